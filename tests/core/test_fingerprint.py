"""The sweep repeats a result exactly when code that it depends on has changed."""

import shutil

import pytest

from compatfix.core import catalogue
from compatfix.doctor.verification import PATCHED, UNPATCHED, Task
from tools import fingerprint

CODE = "\nCHANGED = True\n"


@pytest.mark.parametrize(
    ("path", "added", "repeated"),
    [
        ("probes/checkpoints/resume_weights.py", CODE, [UNPATCHED, PATCHED]),
        ("probes/kit/data.py", CODE, [UNPATCHED, PATCHED]),
        ("fixes/checkpoints/resume_weights/conversion.py", CODE, [PATCHED]),
        ("runtime/patching.py", CODE, [PATCHED]),
        ("runtime/patching.py", "\n# a comment\n", []),
        ("fixes/data/data_seed.py", CODE, []),
        ("probes/kit/ranks.py", CODE, []),
    ],
)
def test_what_a_change_repeats(tmp_path, path, added, repeated):
    shutil.copytree(fingerprint.ROOT / "compatfix", tmp_path / "compatfix", ignore=shutil.ignore_patterns("*.pyc"))
    with open(tmp_path / "compatfix" / path, "a") as file:
        file.write(added)
    tasks = [Task.of(catalogue.BY_ID["resume-weights"], mode) for mode in (UNPATCHED, PATCHED)]
    assert [task.mode for task in tasks if fingerprint.of_task(task, tmp_path) != fingerprint.of_task(task)] == repeated
