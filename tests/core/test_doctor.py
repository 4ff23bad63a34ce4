import io
import json
import os
import shutil
import subprocess
import sys
import typing

import pytest

import compatfix
from compatfix.core import catalogue, versions
from compatfix.core.fix import SERVICE, SEVERITIES
from compatfix.doctor import verification
from compatfix.doctor.pins import environment

SEED = {"transformers": "4.46.0", "accelerate": "1.0.1", "torch": "2.5.0+cu121"}


@pytest.fixture
def installed(monkeypatch):
    def install(**stack):
        found = {name: stack.get(name) for name in versions.PACKAGES}
        monkeypatch.setattr(environment, "read_stack", lambda: (found, []))

    return install


def test_a_matter_of_choice_is_reported_but_never_fails(command, installed, monkeypatch):
    choice = catalogue.load("eval-loss-batches")
    monkeypatch.setattr(catalogue, "records", lambda: {choice.id: choice})
    installed(**SEED)
    status, out, _ = command("doctor", "--strict", "--all")
    words = " ".join(out.split())
    assert status == 0 and choice.advice in words and f"Only if {choice.only_if}." in words
    assert "Debatable behaviour" in words and "NOT" not in words


def test_json(command, installed):
    installed(**SEED)
    status, out, _ = command("doctor", "--json")
    report = json.loads(out)
    fixes = {fix["id"]: fix for fix in report["fixes"]}
    assert (status, list(report), report["schema"], report["packages"]["trl"]) == (
        0,
        ["schema", "packages", "fixes", "recommendation", "notes"],
        1,
        None,
    )
    assert set(fixes) == {fix.id for fix in catalogue.records().values() if fix.kind != SERVICE}
    assert fixes["loss-function-compile"]["fixed_in"] == {"transformers": "4.48.0"}
    assert fixes["loss-function-compile"]["nearest_without"] == {"transformers": "4.45.2"}
    assert (fixes["labels-device"]["affected"], fixes["resume-rng-state"]["affected"]) == (True, False)
    ranks = [list(SEVERITIES).index(fix["severity"]) for fix in report["fixes"]]
    assert ranks == sorted(ranks)


@pytest.mark.parametrize(
    ("stack", "words", "status"),
    [
        ({}, ["--strict"], 0),
        (SEED, [], 0),
        (SEED, ["--strict"], 1),
        ({"transformers": "5.0.0", "peft": "0.17.1"}, [], 1),
        ({"transformers": "4.51.3", "torch": "2.4.1"}, [], 1),
        ({"transformers": "4.28.1"}, [], 1),
        ({"accelerate": "0.29.1"}, ["--fail-on", "crash"], 1),
        ({"accelerate": "0.29.1"}, ["--fail-on", "lost-work"], 0),
        ({"accelerate": "1.14.0"}, ["--fail-on", "LOST_WORK"], 1),
        ({"accelerate": "0.29.1"}, ["--fail-on", "wrong-training"], 1),
    ],
)
def test_exit_status(command, installed, stack, words, status):
    installed(**stack)
    assert command("doctor", *words)[0] == status


def test_an_excluded_fix_remains_with_those_that_need_it(command, installed, monkeypatch):
    installed(**SEED)
    monkeypatch.setenv("COMPATFIX_EXCLUDE", "gradient-accumulation")
    status, out, _ = command("doctor", "--all")
    assert (status, out.count("does NOT fix it")) == (1, 3)


def test_text_fits_and_is_coloured_only_on_a_terminal(command, installed, monkeypatch):
    installed(**SEED)
    monkeypatch.setenv("COLUMNS", "60")
    for words in ([], ["--all"]):
        out = command("doctor", *words)[1]
        assert max(map(len, out.splitlines())) <= 60 and "\x1b" not in out
        assert out.index("wrong-training") < " ".join(out.split("\n")).index("written for")
        assert ("old-loss-overrides" in out) == bool(words)

    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stdout", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    command("doctor")
    assert "\x1b[1m" in terminal.getvalue()


def test_a_fault_of_other_hardware_is_not_called_fine(command, installed):
    installed(transformers="4.38.2", accelerate="0.29.1")
    assert "xla-state: It does not concern this machine" in command("doctor")[1]


@pytest.mark.parametrize(("patched", "status"), [("fine", 0), ("inconclusive", 0), ("broken", 1)])
def test_only_a_probe_that_fails_patched_fails_verify(command, installed, monkeypatch, patched, status):
    installed(accelerate="1.14.0")
    verdicts = {"unpatched": "broken", "patched": patched}
    monkeypatch.setattr(verification, "run", lambda tasks: [(task, verdicts[task.mode], "") for task in tasks])
    found, out, _ = command("doctor", "--verify", "--json")
    assert (found, {fix["patched"] for fix in json.loads(out)["fixes"] if fix["affected"]}) == (status, {patched})


def test_a_probe_that_raises_dies_or_hangs_is_inconclusive_and_the_rest_run(tmp_path, monkeypatch):
    bodies = {
        "raises": "1 / 0",
        "dies": "os._exit(3)",
        "hangs": "time.sleep(60)",
        "kills": "os.kill(os.getppid(), 9); os._exit(0)",
        "answers": "print('noise'); return True, 'x4'",
    }
    for name, body in bodies.items():
        (tmp_path / f"{name}.py").write_text(f"import os, time\ndef probe():\n    {body}\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    results = list(verification.run([verification.Task(name, "unpatched", name, ("trl",)) for name in bodies], 2))
    assert [result.verdict for result in results] == ["inconclusive"] * 4 + ["broken"]
    assert "ZeroDivisionError" in results[0].measured and "no answer" in results[2].measured


@pytest.mark.parametrize("fix", catalogue.records().values(), ids=lambda fix: fix.id)
def test_explain(command, fix):
    status, out, _ = command("explain", fix.id)
    assert status == 0 and fix.upstream in out and fix.symptom in " ".join(out.split())


def test_explain_an_unknown_id(command):
    status, out, errors = command("explain", "resume-wieghts")
    assert (status, out) == (2, "") and "did you mean 'resume-weights'" in errors


@pytest.mark.parametrize("release", ["4.38.2", "4.46.0", "4.57.6", "5.3.0", "5.27.1"])
def test_the_default_fits_one_screen_and_all_describes_each_bug(command, installed, monkeypatch, release):
    installed(transformers=release, accelerate="1.16.0", torch="2.13.0")
    monkeypatch.setenv("COLUMNS", "80")
    short, long = command("doctor")[1], " ".join(command("doctor", "--all")[1].split())
    assert "Keep these versions" in short and len(short.splitlines()) <= 24
    fixes = json.loads(command("doctor", "--json")[1])["fixes"]
    bugs = [fix for fix in fixes if fix["affected"] and fix["kind"] in ("fault", "clash")]
    for fix in bugs:
        assert f"{sum(one['severity'] == fix['severity'] for one in bugs)} {fix['severity']} (" in short
        assert f"{fix['id']} [{fix['severity']}] {fix['summary']}" in long


def test_what_apply_does_not_mend_comes_first(command, installed):
    installed(transformers="5.0.0", peft="0.17.1")
    first = command("doctor")[1].split("\n\n")[2]
    assert first.startswith("apply() does NOT fix") and "peft-hybrid-cache" in first


def test_a_deliberate_removal_is_not_called_unfixed(command, installed, monkeypatch):
    monkeypatch.setattr(
        catalogue, "records", lambda: {"old-trainer-arguments": catalogue.load("old-trainer-arguments")}
    )
    installed(transformers="5.3.0")
    out = command("doctor", "--all")[1]
    assert "on purpose" in out and "Not fixed upstream" not in out and "Nearest release" not in out


@pytest.mark.parametrize(
    "stack",
    [
        {"transformers": "5.0.0", "peft": "0.17.1"},
        {"transformers": "4.51.3", "torch": "2.4.1", "accelerate": "0.28.0", "peft": "0.18.0"},
        {"transformers": "4.40.2", "peft": "0.15.2"},
    ],
)
def test_the_recommended_stack_has_no_fault_left(command, installed, stack):
    installed(**stack)
    status, out, _ = command("doctor", "--json")
    pins = dict(word.strip(",").split("==") for word in json.loads(out)["recommendation"].split() if "==" in word)
    installed(**{**stack, **pins})
    assert (status, command("doctor")[0]) == (1, 0)


@pytest.mark.parametrize(
    ("files", "version", "status"),
    [
        ({"transformers-4.46.0.dist-info/RECORD": ""}, "unreadable", 1),
        ({"transformers-4.46.0.dist-info/METADATA": ""}, "unreadable", 1),
        ({"transformers-4.46.0.dist-info/METADATA": "", "transformers-5.3.0.dist-info/METADATA": "5.3.0"}, "5.3.0", 0),
        ({"transformers-4.46.0.dist-info/METADATA": "4.46.0", "transformers/__init__.py": "5.3.0"}, "5.3.0", 0),
        ({"transformers-4.46.0.dist-info/METADATA": "", "transformers/__init__.py": "5.3.0"}, "5.3.0", 0),
        ({f"transformers-{one}.dist-info/METADATA": one for one in ("4.46.0", "5.3.0")}, None, 1),
    ],
)
def test_a_stale_or_empty_dist_info_folder_gives_no_clean_bill(command, tmp_path, monkeypatch, files, version, status):
    for name, held in files.items():
        form = '__version__ = "{}"\n1 / 0' if name.endswith(".py") else "Name: transformers\nVersion: {}\n"
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(held and form.format(held))
    monkeypatch.syspath_prepend(tmp_path)
    found, out, _ = command("doctor", "--json")
    assert (json.loads(out)["packages"]["transformers"], found) == (version, status)


def test_a_version_that_follows_the_requirements_is_read(command, tmp_path, monkeypatch):
    (tmp_path / "trl-0.9.6.dist-info").mkdir()
    (tmp_path / "trl-0.9.6.dist-info/METADATA").write_text("Name: trl\nRequires-Dist: numpy\nVersion: 0.9.6\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert json.loads(command("doctor", "--json")[1])["packages"]["trl"] == "0.9.6"


def test_every_public_name_is_there_after_a_bare_import():
    script = "import compatfix as c; print(c.verdict.Verdict is c.Verdict, {*c.__all__} - {*dir(c)}, hasattr(c, 'x'))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["True", "set()", "False"]


def test_the_annotations_of_check_can_be_resolved():
    assert typing.get_type_hints(compatfix.check)["return"] is compatfix.Verdict


def test_the_package_works_from_a_zip_file(tmp_path):
    archive = shutil.make_archive(tmp_path / "zipped", "zip", os.path.dirname(compatfix.__path__[0]), "compatfix")
    script = f"import sys; sys.path.insert(0, {archive!r}); import compatfix as c; c.apply(); print(c.__file__)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).startswith(archive)


@pytest.mark.parametrize("redirection", [">&-", *[">/dev/full"] * os.path.exists("/dev/full")])
@pytest.mark.parametrize("words", ["doctor", "explain watch", "--help"])
def test_an_output_that_takes_nothing_is_named(words, redirection):
    done = subprocess.run(f'"{sys.executable}" -m compatfix {words} {redirection}', shell=True, capture_output=True)
    assert done.returncode == 2 and done.stderr.startswith(b"compatfix: cannot write") and done.stderr.count(b"\n") == 1


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("TypeError: TrainingArguments.__init__() got an unexpected keyword argument 'no_cuda'", "use_cpu"),
        ("TypeError: __init__() got an unexpected keyword argument 'evaluation_strategy'", "eval_strategy"),
        (
            "TypeError: Mine.compute_loss() got an unexpected\n keyword argument ‘num_items_in_batch’",
            "old-loss-overrides",
        ),
        (
            "TypeError: Qwen2ForCausalLM.__init__() got an unexpected keyword argument 'load_in_4bit'",
            "quantization_config",
        ),
        ("TypeError: Mine.log() takes 2 positional arguments but 3 were given", "start_time"),
        (
            "ImportError: cannot import name 'AdamW' from 'transformers' (site-packages/transformers)",
            "torch.optim.AdamW",
        ),
        ("ImportError: cannot import name 'HybridCache' from 'transformers'", "peft-hybrid-cache"),
        ("ModuleNotFoundError: No module named 'transformers.deepspeed'", "transformers.integrations.deepspeed"),
        ("AttributeError: 'AdamW' object has no attribute 'train'", "optimizer-train-mode"),
        ("AttributeError: 'Qwen2ForCausalLM' object has no attribute 'warnings_issued'", "trl-warnings-issued"),
        ("AttributeError: BertTokenizer has no attribute encode_plus", "tokenizer(...)"),
        ("_pickle.UnpicklingError: Weights only load failed. This file can still be loaded", "resume-rng-state"),
        ("RuntimeError: Expected all tensors to be on the same device, but found cuda:1", "labels-device"),
        (
            "ValueError: Some specified arguments are not used by the HfArgumentParser: ['--warmup_ratio']",
            "warmup_steps",
        ),
        ("--evaluation_strategy", "eval_strategy"),
        ("max_seq_length=512", "max_length"),
        ("group_by_length", "prediction-order"),
        ("gradient_accumulation_steps", "gradient-accumulation"),
        ("load_best_model_at_end", "best-checkpoint"),
    ],
)
def test_explain_an_error_or_an_argument(command, text, wanted):
    status, out, _ = command("explain", text)
    assert status == 0 and wanted in out


def test_explain_a_traceback_on_standard_input(command, monkeypatch):
    text = "Traceback (most recent call last):\r\n  File 'a.py'\r\nKeyError: 'eval_loss'\r\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode("utf-16"))))
    assert command("explain", "-")[1].startswith("peft-eval-loss")


def test_explain_does_not_guess(command):
    status, out, errors = command("explain", "ValueError: could not convert string to float")
    assert (status, out) == (2, "") and "no known bug" in errors


def test_doctor_loads_no_torch_and_no_parser():
    script = "import sys; from compatfix import cli; cli.main(['doctor']); sys.exit(' '.join(sys.modules))"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr.split()
    assert "compatfix.doctor.output" in loaded and not {"yaml", "torch", "transformers"} & {*loaded}
