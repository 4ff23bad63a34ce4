"""`[tool.compatfix]`, and what a child process inherits."""

import json
import os
import subprocess
import sys

import pytest

import compatfix
from compatfix.core import settings

CHOICE = (
    "import compatfix; compatfix.status(); from compatfix.core.state import process; "
    "print(sorted(process.wanted), bool(process.strict))"
)


@pytest.fixture
def project(tmp_path, monkeypatch):
    def write(table):
        (tmp_path / "pyproject.toml").write_text(f"[tool.compatfix]\n{table}\n")
        (tmp_path / "inner").mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / "inner")

    return write


def python(*words):
    return subprocess.run([sys.executable, *words], capture_output=True, text=True, check=True).stdout.strip()


def test_arguments_and_variables_win_over_the_file(project, monkeypatch):
    project('only = ["watch", "data-seed"]\nexclude = ["data-seed"]\nstrict = true')
    assert settings.choose() == (["watch", "data-seed"], {"data-seed": settings.IN_PROJECT}, True)
    assert settings.choose(["data-seed"], strict=False) == (["data-seed"], {}, False)
    assert settings.choose(exclude=[]).excluded == {}
    monkeypatch.setenv("COMPATFIX_EXCLUDE", "watch")
    assert list(settings.choose().excluded) == ["watch"]


@pytest.mark.parametrize(
    ("table", "named"),
    [("exclud = []", "'exclud'"), ('only = ["wach"]', "'watch'"), ('strict = "yes"', "strict"), ("only = [", "toml")],
)
def test_a_mistake_is_named(project, command, table, named):
    project(table)
    with pytest.raises(compatfix.CompatfixError, match=named):
        compatfix.apply()
    for words in (["doctor"], ["run", "-c", "pass"]):
        status, _, errors = command(*words)
        assert status == 2 and named in errors


def test_run_follows_the_file_and_then_the_script(project):
    project('only = ["watch"]\nstrict = true')
    assert python("-m", "compatfix", "run", "-c", CHOICE) == "['watch'] True"
    asking = f"import compatfix; compatfix.apply(only=['data-seed'], strict=False); {CHOICE}"
    assert python("-m", "compatfix", "run", "-c", asking) == "['data-seed'] False"


def test_a_child_process_inherits_the_choice_until_revert():
    untouched = "import sys; print('compatfix' in sys.modules)"
    assert python("-c", untouched) == "False"
    compatfix.apply(only=["data-seed"])
    assert python("-c", CHOICE) == "['data-seed'] False" and python("-c", untouched) == "False"
    assert python("-c", f"import importlib.util; importlib.util.find_spec('peft'); {untouched}") == "True"
    compatfix.revert()
    assert python("-c", untouched) == "False" and settings.INHERIT not in os.environ


def test_a_damaged_variable_stops_no_python(monkeypatch):
    monkeypatch.setenv(settings.INHERIT, json.dumps([["a-later-fix"], {}, False]))
    assert python("-c", "import compatfix; compatfix.status(); print(1)") == "1"
