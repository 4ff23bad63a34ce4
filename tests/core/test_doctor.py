import io
import json
import sys

import pytest

from compatfix.core import catalogue, versions
from compatfix.core.record import SEVERITIES
from compatfix.doctor import verification

SEED = {"transformers": "4.46.0", "accelerate": "1.0.1", "torch": "2.5.0+cu121"}


@pytest.fixture
def installed(monkeypatch):
    return lambda **stack: monkeypatch.setattr(versions, "from_metadata", stack.get)


def test_a_matter_of_choice_is_reported_but_never_fails(command, installed, monkeypatch):
    choice = catalogue.BY_ID["eval-loss-batches"]
    monkeypatch.setattr(catalogue, "FIXES", (choice,))
    installed(**SEED)
    status, out, _ = command("doctor", "--strict", "--verify")
    words = " ".join(out.split())
    assert status == 0 and choice.advice in words and f"Only if {choice.only_if}." in words
    assert "Matters of choice" in words and "NOT" not in words


def test_json(command, installed):
    installed(**SEED)
    status, out, _ = command("doctor", "--json")
    report = json.loads(out)
    fixes = {fix["id"]: fix for fix in report["fixes"]}
    assert (status, list(report), report["schema"], report["packages"]["trl"]) == (
        0,
        ["schema", "packages", "fixes"],
        1,
        None,
    )
    assert set(fixes) == set(catalogue.BY_ID)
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
    ],
)
def test_exit_status(command, installed, stack, words, status):
    installed(**stack)
    assert command("doctor", *words)[0] == status


def test_an_excluded_fix_remains_with_those_that_need_it(command, installed, monkeypatch):
    installed(**SEED)
    monkeypatch.setenv("COMPATFIX_EXCLUDE", "gradient-accumulation")
    status, out, _ = command("doctor")
    assert (status, out.count("does NOT mend")) == (1, 3)


def test_text_fits_and_is_coloured_only_on_a_terminal(command, installed, monkeypatch):
    installed(**SEED)
    monkeypatch.setenv("COLUMNS", "60")
    out = command("doctor")[1]
    assert max(map(len, out.splitlines())) <= 60 and "\x1b" not in out
    assert out.index("gradient-accumulation") < out.index("written for an earlier") < out.index("old-loss-overrides")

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


@pytest.mark.parametrize("fix", catalogue.FIXES, ids=lambda fix: fix.id)
def test_explain(command, fix):
    status, out, _ = command("explain", fix.id)
    assert status == 0 and fix.upstream in out and fix.symptom in " ".join(out.split())


def test_explain_an_unknown_id(command):
    status, out, errors = command("explain", "resume-wieghts")
    assert (status, out) == (2, "") and "did you mean 'resume-weights'" in errors
