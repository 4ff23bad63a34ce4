"""Brings a release's tests/ folder, and nothing else of it, so that the installed package is the one under test."""

from __future__ import annotations

import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from compatfix.errors import CompatfixError

from .suites import Suite

# What transformers' mixins import, and its source distribution lacks. None of their tests that run here uses it.
_LEFT_OUT = {
    "exporters/test_export.py": "ExportTesterMixin = type('Absent', (), {})",
    "generation/test_utils.py": "GenerationTesterMixin = type('Absent', (), {})",
    "utils/test_configuration_utils.py": "config_common_kwargs = {}",
    "fixtures/sample_text.txt": "A tokenizer's tests want some lines of text, with 1 or 2 numbers.\n" * 30,
}


def run(*words: object) -> None:
    """Run a program, or raise with its last words."""
    try:
        subprocess.run(list(map(str, words)), check=True, capture_output=True, text=True)
    except FileNotFoundError:
        raise CompatfixError(f"{words[0]} is not installed") from None
    except subprocess.CalledProcessError as error:
        raise CompatfixError(f"{Path(str(words[0])).name} failed: {error.stderr.strip()[-400:]}") from None


def tests(suite: Suite, version: str, source: str | None, folder: Path) -> None:
    """Fill `folder`/tests. `source` is a checkout, or a git directory with `@REVISION` if that is not the tag."""
    if source or not (folder / "tests").is_dir():
        _fetch(suite, version, source, folder)
    if suite.driver:
        shutil.copy(Path(__file__).with_name("common_tests.py"), folder / "tests" / suite.files)
        for name, text in _LEFT_OUT.items():
            (folder / "tests" / name).parent.mkdir(exist_ok=True)
            (folder / "tests" / name).write_text(text)


def _fetch(suite: Suite, version: str, source: str | None, folder: Path) -> None:
    package = suite.package
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        place, _, revision = (source or "").partition("@")
        if source and not revision and Path(place, "tests").is_dir():
            shutil.copytree(Path(place, "tests"), scratch / "tests")
        elif source:
            run("git", "-C", place, "archive", "-o", scratch / "tests.tar", revision or f"v{version}", "tests")
        elif suite.in_sdist:
            download = ("pip", "download", "--no-deps", "--no-binary", package, "--dest", scratch)
            run(sys.executable, "-m", *download, f"{package}=={version}")
        else:
            address = f"https://github.com/huggingface/{package}"
            run("git", "clone", "--quiet", "--depth", 1, "--branch", f"v{version}", address, scratch / package)
        for file in list(scratch.glob("*.tar*")):
            with tarfile.open(file) as archive:
                archive.extractall(scratch, filter="data")
        found = next((one for pattern in ("tests", "*/tests") for one in scratch.glob(pattern)), None)
        if found is None:
            raise CompatfixError(f"{source or f'{package} {version}'} has no folder of tests")
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(found, folder / "tests")
        (folder / "tests" / "__init__.py").touch()  # a source distribution leaves it out
