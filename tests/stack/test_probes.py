"""In every environment, each fix is broken unpatched and fine patched, or not applied and fine."""

import importlib
import json
import subprocess
import sys

import pytest

import compatfix
from compatfix.core import catalogue
from compatfix.core.fix import CHOICE
from compatfix.doctor import verification
from tools import expectations

from .conftest import STACK


@pytest.mark.parametrize("alone", [True, False], ids=["transformers_alone", "other_packages"])
def test_every_expected_probe_runs_and_agrees_with_its_record(alone):
    fixes = [fix for fix in expectations.runnable(STACK) if (fix.packages == ["transformers"]) == alone]
    expected = expectations.expected(fixes, STACK)
    results = list(verification.run(expected))
    assert {result.task for result in results} == set(expected) != set()
    wrong = [expectations.disagreement(task, expected[task], *outcome, STACK) for task, *outcome in results]
    assert not any(wrong), "\n".join(filter(None, wrong))


@pytest.mark.on(transformers=(None, "5.0.0"))
def test_fixes_are_applied_exactly_where_they_are_needed():
    compatfix.apply(strict=True)
    import transformers.trainer  # noqa: F401

    if STACK["trl"]:
        from trl import SFTTrainer  # noqa: F401

    for fix in compatfix.status():
        record = catalogue.load(fix.id)
        if fix.affected and record.hooks:
            importlib.import_module(record.hooks[0].module)
    for fix in compatfix.status():
        present = "excluded" if catalogue.load(fix.id).kind == CHOICE else "applied"
        assert fix.state == (present if fix.affected else "not needed"), fix


@pytest.mark.on(peft=("0.16.0", "0.18.0"), transformers=("5.0.0",))
def test_doctor_names_a_clash_that_has_no_patch():
    doctor = subprocess.run([sys.executable, "-m", "compatfix", "doctor", "--json"], capture_output=True, text=True)
    clash = next(fix for fix in json.loads(doctor.stdout)["fixes"] if fix["id"] == "peft-hybrid-cache")
    assert (doctor.returncode, clash["affected"], clash["mended"]) == (1, True, False)
    assert "peft>=0.18" in clash["note"]
