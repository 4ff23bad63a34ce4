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
        ("files/loading/conversion.py", CODE, [PATCHED]),
        ("core/patching.py", CODE, [PATCHED]),
        ("core/patching.py", "\n# a comment\n", []),
        ("fixes/data/data_seed.py", CODE, []),
        ("probes/kit/preferences.py", CODE, []),
        ("probes/kit/__init__.py", CODE, [UNPATCHED, PATCHED]),
        ("probes/server.py", CODE, [UNPATCHED, PATCHED]),
    ],
)
def test_what_a_change_repeats(tmp_path, path, added, repeated):
    shutil.copytree(fingerprint.ROOT / "compatfix", tmp_path / "compatfix", ignore=shutil.ignore_patterns("*.pyc"))
    with open(tmp_path / "compatfix" / path, "a") as file:
        file.write(added)
    tasks = [Task.of(catalogue.load("resume-weights"), mode) for mode in (UNPATCHED, PATCHED)]
    assert [task.mode for task in tasks if fingerprint.of_task(task, tmp_path) != fingerprint.of_task(task)] == repeated


@pytest.mark.parametrize(
    "files",
    [
        {"a.py": "import_module('compatfix.inner.far')"},
        {"a.py": "TARGET = 'compatfix.inner.far:name'"},
        {"a.py": "import_module(f'compatfix.inner.{name}')"},
        {"a.py": "from compatfix import inner", "inner/__init__.py": "lambda n: import_module(f'{__name__}.{n}')"},
        {"a.py": "from compatfix.inner import x", "inner/__init__.py": "lambda: import_module('.far', __package__)"},
        {"a.py": "import compatfix", "__init__.py": "def late():\n    from compatfix.inner import far"},
        {"a.py": "import compatfix.inner.near", "inner/__init__.py": "from . import far", "inner/near.py": ""},
    ],
)
def test_a_module_is_noticed_however_it_is_imported(tmp_path, files):
    for root, far in (("before", ""), ("after", CODE)):
        empty = dict.fromkeys(["__init__.py", "b.py", "inner/__init__.py", "probes/server.py"], "")
        for name, text in {**empty, **files, "inner/far.py": far}.items():
            (path := tmp_path / root / "compatfix" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
    for module, hashes in (("compatfix.a", 2), ("compatfix.b", 1)):
        assert len({fingerprint.of_modules([module], tmp_path / root) for root in ("before", "after")}) == hashes
