"""Programs for transformers 4, against what they give there. On that release the stored results are checked."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import compatfix
from compatfix import cli

from . import script_for_4_57

HERE = Path(__file__).parent
newest = pytest.mark.on(transformers=("5.27.1",))


def flat(value, path=""):
    if not isinstance(value, (dict, list, tuple)):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {inner: leaf for key, part in items for inner, leaf in flat(part, f"{path}/{key}").items()}


def check_case(case):
    wanted = json.loads((HERE / "script_for_4_57.json").read_text())[case.__name__]
    assert flat(case()) == pytest.approx(flat(wanted), abs=1e-4)


def check_script(path):
    printed = subprocess.run([sys.executable, path], capture_output=True, text=True, cwd=path.parent)
    assert printed.returncode == 0, printed.stderr
    wanted = json.loads((HERE / "script_for_4_46.json").read_text())
    assert flat(json.loads(printed.stdout.splitlines()[-1])) == pytest.approx(flat(wanted), abs=1e-4)


@pytest.mark.on(transformers=("4.57.6", "5.0.0"))
@pytest.mark.parametrize("case", script_for_4_57.CASES)
def test_these_are_the_results_of_4_57(case):
    check_case(case)


@newest
@pytest.mark.parametrize("case", script_for_4_57.CASES)
def test_a_restored_call_gives_its_old_result(case):
    compatfix.apply()
    check_case(case)


@pytest.mark.on(transformers=("4.46.0", "4.46.1"))
def test_these_are_the_results_of_4_46():
    check_script(HERE / "script_for_4_46.py")


@newest
def test_a_migrated_script_gives_its_old_results_without_compatfix(tmp_path):
    script = Path(shutil.copy(HERE / "script_for_4_46.py", tmp_path))
    assert cli.main(["migrate", str(script), "--from", "4.46.0"]) == 0
    check_script(script)


@newest
def test_a_placeholder_is_only_for_an_import_that_would_fail():
    compatfix.apply()
    import transformers
    from transformers import SquadExample, TFBertModel

    assert not hasattr(transformers, "SquadExample") and not isinstance(object(), TFBertModel)
    with pytest.raises(ImportError, match="datasets library"):
        SquadExample("a question")
    try:
        from transformers import HybridCache
    except ImportError:
        HybridCache = None
    assert HybridCache is None
