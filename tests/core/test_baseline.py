"""`doctor --baseline`, and the pre-commit hook."""

import json
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

OLD = "transformers==4.57.6\naccelerate==1.10.1\npeft==0.17.0\n"


@pytest.fixture
def change(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def judge(new, *words, old=OLD):
        Path("old.txt").write_text(old)
        Path("new.txt").write_text(new)
        status, out, _ = command("doctor", "-r", "new.txt", "--baseline", "old.txt", "--json", *words)
        return status, json.loads(out)["baseline"]

    return judge


def test_new_bugs_that_apply_fixes_pass(change):
    status, found = change(new := OLD.replace("4.57.6", "5.3.0").replace("0.17.0", "0.18.0"))
    assert status == 0 and "rope-settings" in found["brings"] and "newer-files" in found["removes"]
    assert change(new, "--fail-on", "crash")[0] == 1
    assert change(new, "--fail-on", "crash", old=new)[0] == 0


def test_a_new_bug_that_stays_fails_and_an_old_one_does_not(change):
    status, found = change(new := OLD.replace("4.57.6", "5.3.0"))
    assert (status, found["unfixed"]) == (1, ["peft-hybrid-cache"])
    assert change(new.replace("1.10.1", "1.12.0"), old=new)[0] == 0


def test_an_untested_release_fails(change):
    status, found = change(OLD.replace("1.10.1", "9.0.0"))
    assert status == 1 and "accelerate 9.0.0" in found["untested"][0]


@pytest.mark.parametrize("table", ['exclude = ["rope-settings"]', 'only = ["watch"]'])
def test_a_fix_that_the_project_leaves_out_is_no_failure(change, command, monkeypatch, table):
    new = OLD.replace("4.57.6", "5.3.0").replace("0.17.0", "0.18.0")
    Path("pyproject.toml").write_text(f"[tool.compatfix]\n{table}")
    assert change(new)[0] == command("doctor", "-r", "new.txt")[0] == 0
    monkeypatch.setenv("COMPATFIX_DISABLE", "1")
    assert change(new)[0] == 1


def test_the_pre_commit_hook(command, tmp_path, monkeypatch):
    def git(*words):
        subprocess.run(["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *words], check=True)

    (hook,) = yaml.safe_load((Path(__file__).parents[2] / ".pre-commit-hooks.yaml").read_text())
    words = [*shlex.split(hook["entry"])[1:], "requirements.txt", "requirements-docs.txt"]
    monkeypatch.chdir(tmp_path)
    Path("requirements-docs.txt").write_text("sphinx\n")
    Path("requirements.txt").write_text(OLD)
    assert command(*words)[0] == 2
    git("init", "-q")
    assert command(*words)[0] == 0
    git("add", ".")
    git("commit", "-qm", "Pin")
    Path("requirements.txt").write_text(OLD.replace("4.57.6", "5.3.0"))
    status, out, _ = command(*words)
    assert status == 1 and "transformers 4.57.6 -> transformers 5.3.0" in out and "peft-hybrid-cache" in out
