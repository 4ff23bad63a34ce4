"""diff on kept records, and on damaged ones. tests/stack/runs/test_diff.py has real runs."""

import importlib.metadata
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from packaging.requirements import Requirement
from packaging.version import Version

from compatfix.cli import diff, overlay, trying
from compatfix.comparing import privacy, reach
from compatfix.comparing.comparing import Difference
from compatfix.core import catalogue

RECORDS = Path(__file__).with_name("records")
SAMPLE = RECORDS / "1.3.0.json"


def changed(folder, change):
    record = json.loads(SAMPLE.read_text())
    change(record["parts"][0])
    (folder / "b.json").write_text(json.dumps(record))
    return folder / "b.json"


def test_a_changed_default_is_named_with_the_line_that_restores_it(command, tmp_path):
    def change(part):
        part["settings"]["arguments"].update(adam_epsilon=1e-6, save_steps=7)
        part["trace"]["steps"][1]["rate"] *= 2

    status, out, _ = command("diff", SAMPLE, changed(tmp_path, change), "--json")
    answer = json.loads(out)
    assert (status, answer["same"], answer["stage"], answer["step"]) == (1, False, "update", 2)
    assert [(one["kind"], one["restore"]) for one in answer["causes"]] == [("changed default", "adam_epsilon=1e-08")]


@pytest.mark.parametrize("name", ["final_logit_softcapping", "do_layer_norm_before", "relative_attention_num_buckets"])
def test_a_key_of_the_config_is_not_taken_for_an_argument_that_cannot_matter(name):
    assert reach.of_setting("config", name) is not None and reach.of_setting("arguments", "log_on_each_node") is None


def test_a_run_that_has_diverged_is_the_same_as_itself(command, tmp_path):
    def change(part):
        for step in part["trace"]["steps"]:
            step.update(loss="nan", gradient=["nan " * 5] * len(step["gradient"]))
            step.update(update=["nan " * 6] * len(step["update"]))

    file = changed(tmp_path, change)
    assert (command("diff", file, file)[0], command("diff", SAMPLE, file)[0]) == (0, 1)


def test_what_may_part_the_runs_later_is_no_cause(command, tmp_path):
    file = changed(tmp_path, lambda part: part["settings"]["run"].update(mixed_precision="bf16"))
    answer = json.loads(command("diff", SAMPLE, file, "--json")[1])
    assert (answer["same"], answer["causes"], [one["name"] for one in answer["later"]]) == (
        True,
        [],
        ["mixed_precision"],
    )


def test_it_says_what_a_record_beside_weights_lacks(command, tmp_path):
    file = changed(tmp_path, lambda part: part.update(trace=privacy.outline(part["trace"])))
    status, out, _ = command("diff", SAMPLE, file)
    assert status == 0 and "Not compared: the weights' values" in out and "The same for" not in out
    answer = json.loads(command("diff", file, file, "--json")[1])
    assert answer["same"] is None and "loss" in answer["not_compared"]


def test_it_says_no_more_than_was_compared_and_takes_a_runs_folder(command, tmp_path):
    (tmp_path / "checkpoint-10").mkdir()
    changed(tmp_path, lambda part: part["trace"]["steps"].pop()).rename(tmp_path / "checkpoint-10" / "compatfix.json")
    assert command("diff", SAMPLE, tmp_path) == (0, "The same for the first 2 steps.\n", "")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("missing.json", "No such file"),
        ("schema-1.json", "has no trace"),
        ("1.2.0.json", "written by 1.2.0"),
        (".", "holds no"),
    ],
)
def test_what_cannot_be_compared_is_named(command, name, cause):
    status, out, errors = command("diff", SAMPLE, RECORDS / name)
    assert (status, out) == (2, "") and cause in errors and str(RECORDS / name) in errors


def places(value, path=()):
    yield path
    members = value.items() if isinstance(value, dict) else enumerate(value[:2]) if isinstance(value, list) else ()
    for key, inner in list(members)[:12]:
        yield from places(inner, (*path, key))


PLACES = [path for path in places(json.loads(SAMPLE.read_text())["parts"][0]) if path]
PLACES += [
    (key, *path) for key in ("trace", "settings") for path in places(json.loads(SAMPLE.read_text())["parts"][0][key])
]


@settings(max_examples=300, suppress_health_check=list(HealthCheck))
@given(
    st.sampled_from(PLACES),
    st.sampled_from([None, -1, 1e400, "", "nan nan nan nan nan", "1 2", [], {}, [[]], "\x1b"]),
    st.booleans(),
)
def test_any_damage_gives_an_answer_or_its_cause(command, tmp_path, path, value, lacks_values):
    def change(part):
        if lacks_values and "weights" not in path:
            del part["trace"]["weights"]
        for key in path[:-1]:
            part = part[key]
        part[path[-1]] = value

    file = changed(tmp_path, change)
    for status, out, errors in (command("diff", SAMPLE, file), command("diff", file, SAMPLE)):
        assert bool(errors) == (status == 2) and "\x1b" not in out


def test_it_imports_no_torch():
    script = "import sys; from compatfix import cli; cli.main(sys.argv[1:]); sys.exit(' '.join(sys.modules))"
    loaded = subprocess.run(
        [sys.executable, "-c", script, "diff", SAMPLE, SAMPLE], capture_output=True, text=True
    ).stderr.split()
    assert "compatfix.comparing.causes" in loaded and not {"torch", "transformers"} & {*loaded}


def test_the_faults_that_can_be_a_cause_exist():
    assert set(reach.FAULTS) <= set(catalogue.INDEX)


def test_doctor_gives_a_line_for_each_run_of_a_sweep(command, tmp_path):
    for name in ("rate-1", "rate-2", "cut"):
        (tmp_path / name).mkdir()
        shutil.copy(RECORDS / "1.2.0.json", tmp_path / name / "compatfix.json")
    (tmp_path / "cut" / "compatfix.json").write_text("{")
    status, out, _ = command("doctor", tmp_path, "--json")
    assert status == 0
    assert [(one["name"], bool(one["error"])) for one in json.loads(out)["runs"]] == [
        ("cut", True),
        ("rate-1", False),
        ("rate-2", False),
    ]
    assert "rate-2: no known bug found" in command("doctor", tmp_path)[1]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["try", "trl==1", "-c", "1"], "put -- before"),
        (["try", "--", "-c", "1"], "name a release"),
        (["try", "trl=1", "--", "-c", "1"], "not a requirement"),
        (["run", "--record", "train.py", "-c", "1"], "takes a .json file"),
        (["run", "--record", "a.json", "-c", "1"], "took no optimizer step"),
        (["run", "--unpatched=no", "-c", "1"], "takes no value"),
    ],
)
def test_bad_usage(command, words, cause):
    status, _, errors = command(*words)
    assert status == 2 and cause in errors


@given(st.integers(1, 12), st.sets(st.integers(1, 11), max_size=3))
@settings(suppress_health_check=list(HealthCheck))
def test_bisecting_finds_the_first_release_that_differs_and_runs(monkeypatch, capsys, first, crashing):
    class Trial:
        def pins(self, requirements):
            return int(requirements[0].partition("==")[2])

        def under(self, release):
            found = Difference("loss", 1, "") if release >= first else None
            return trying.Outcome(None if release in crashing else diff.Answer(found, 3, []))

    monkeypatch.setattr(overlay, "releases_between", lambda *_: [Version(str(one)) for one in range(1, 13)])
    trying._bisect(Trial(), "trl", [], (Version("0"), Version("12")), Trial().under(12))
    assert capsys.readouterr().out.startswith(f"trl {min(set(range(first, 13)) - crashing)} is the first")


@pytest.mark.parametrize("line", ["my_lib @ file:///a/b.whl", "my-lib==1.0 (from file:///a/b.whl)"])
def test_a_direct_url_is_installed_from_there_whether_or_not_uv_has_it_cached(line):
    assert str(overlay.Pin.parse(line)) == "my-lib @ file:///a/b.whl"


def test_a_clash_is_named_with_the_requirement_to_add(monkeypatch):
    here = {"transformers": "4.57.6", "accelerate": "1.10.1", "torch": "2.13.0", "peft": "0.17.1"}
    monkeypatch.setattr(trying.versions, "installed", lambda: {**dict.fromkeys(trying.versions.PACKAGES), **here})
    pins, asked = [overlay.Pin("transformers", "5.27.1")], [Requirement("transformers==5.27.1")]
    (clash,) = trying._clashes(pins, asked, False)
    assert "peft-hybrid-cache" in clash and clash.endswith('Add "peft>=0.18.0" to the requirements.')
    assert trying._clashes([*pins, overlay.Pin("peft", "0.18.0")], asked, False) == []


def test_each_run_gets_the_piped_input_and_shows_its_prompt():
    script = """
import os, sys
from compatfix.cli.console import Console
console = Console()
for asking in ("print(input('Name? '))", "pass", "import sys; print(len(sys.stdin.read()))"):
    console.call([sys.executable, "-c", asking], dict(os.environ))
    print(console.output.strip())
"""
    done = subprocess.run([sys.executable, "-c", script], input="Ada\n" + "x" * 10**6, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["Name? Ada", "", "1000004"] and "Name? " in done.stderr


def test_try_knows_which_installed_packages_a_moved_dependency_would_break():
    assert "pytest" in overlay._ruling_out([overlay.Pin("pluggy", "0.1")])
    assert "pytest" not in overlay._ruling_out([overlay.Pin("pluggy", importlib.metadata.version("pluggy"))])


def test_a_record_with_calls_is_compared_with_its_like_and_with_an_older_one(command):
    with_calls = RECORDS / "1.5.0-private.json"
    assert command("diff", with_calls, with_calls)[:2] == (0, "The same for 2 calls and the first 3 steps.\n")
    assert json.loads(command("diff", SAMPLE, with_calls, "--json")[1])["stage"] == "weights"
