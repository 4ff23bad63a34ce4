"""What `compatfix diff` says of recorded calls. These records are written out, so no torch is needed."""

import json
import subprocess
import sys

import pytest

from compatfix.comparing import SCHEMA
from compatfix.comparing.answers import compare

LOAD = {
    "what": "model.from_pretrained",
    "stage": "weights",
    "weights": {},
    "sizes": {},
    "dtype": "float32",
    "is_own": False,
}


def call(what, stage, result, **more):
    return {"what": what, "stage": stage, "result": result, **more}


def generated(ids, **more):
    return call("model.generate", "generation", {"": {"type": "Tensor", "digest": ids, "ids": [ids]}}, **more)


@pytest.fixture
def causes(tmp_path):
    """Of a difference between these calls on transformers 4 and on 5, each after loading a model."""

    def run(*calls, load=LOAD):
        for version, last in zip(("4.57.6", "5.27.1"), calls):
            part = {"packages": {"transformers": version}, "applied": [], "mended": []}
            common = {"place": "job.py:1", "source": "", "step": 0, "by_pipeline": False, "settings": {}}
            record = {"schema": SCHEMA, "parts": [part], "calls": [{**common, **one} for one in (load, last)]}
            (tmp_path / version).write_text(json.dumps(record))
        return [cause.name for cause in compare(tmp_path / "4.57.6", tmp_path / "5.27.1").causes]

    return run


def test_only_the_bugs_that_the_model_can_have_are_named(causes):
    pair = [call("model()", "outputs", {"": {"type": "float", "number": number}}) for number in (1.0, 2.0)]
    assert causes(*pair) == ["transformers"]
    assert "own-model-buffers" in causes(*pair, load={**LOAD, "is_own": True})
    assert "rope-settings" in causes(*pair, load={**LOAD, "settings": {"rope_theta": 1e4}})


def test_sampling_without_a_seed_is_the_whole_cause(causes):
    assert causes(*(generated(ids, random=ids, seed=None) for ids in ("1 2", "1 3"))) == ["seed"]


def test_a_pipeline_that_ignores_max_length_is_named(causes):
    more = {"by_pipeline": True, "given": {".max_length": {"type": "int", "value": 2}}}
    pair = [generated(ids, settings={"max_new_tokens": most}, **more) for ids, most in (("1 2 3", 256), ("1 2", None))]
    assert causes(*pair) == ["max_new_tokens", "pipeline-max-length"]


def test_a_pipeline_that_ignores_return_all_scores_is_named(causes):
    every = call("pipeline()", "outputs", {"[0]": {"type": "list"}, "[0][0].label": {"type": "str"}})
    best = call("pipeline()", "outputs", {"[0]": {"type": "dict"}, "[0].label": {"type": "str"}})
    assert causes(every, best) == ["return_all_scores"]
    assert causes(best, every) == ["transformers"]


def test_a_crash_before_the_first_call_is_recorded_with_its_line(tmp_path, command):
    (tmp_path / "transformers.py").write_text("__version__ = '5.27.1'\ndef pipeline():\n    raise KeyError('task')\n")
    (tmp_path / "job.py").write_text("import transformers\ntransformers.pipeline()\n")
    words = [sys.executable, "-m", "compatfix", "run", "--unpatched", "--record", "b.json", "job.py"]
    assert subprocess.run(words, cwd=tmp_path, capture_output=True, check=False).returncode == 1
    record = json.loads((tmp_path / "b.json").read_text())
    (tmp_path / "a.json").write_text(
        json.dumps({**record, "status": 0, "error": "", "calls": [generated("1", source="")]})
    )
    status, out, _ = command("diff", tmp_path / "a.json", tmp_path / "b.json")
    assert status == 1 and out.startswith("Different at job.py:2: B ends with KeyError: 'task'")
    assert command("diff", tmp_path / "b.json", tmp_path / "b.json")[0] == 2
