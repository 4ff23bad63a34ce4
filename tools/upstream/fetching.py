"""Brings a release's tests/ folder, and nothing else of it, so that the installed package is the one under test."""

from __future__ import annotations

import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from compatfix.errors import CompatfixError

from .suites import SUITES


def run(*words: object) -> None:
    """Run a program, or raise with its last words."""
    try:
        subprocess.run(list(map(str, words)), check=True, capture_output=True, text=True)
    except FileNotFoundError:
        raise CompatfixError(f"{words[0]} is not installed") from None
    except subprocess.CalledProcessError as error:
        raise CompatfixError(f"{Path(str(words[0])).name} failed: {error.stderr.strip()[-400:]}") from None


def tests(package: str, version: str, source: str | None, folder: Path) -> None:
    """Fill `folder`/tests. `source` is a checkout, or a git directory with `@REVISION` if that is not the tag."""
    if source is None and (folder / "tests").is_dir():
        return
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        place, _, revision = (source or "").partition("@")
        if source and not revision and Path(place, "tests").is_dir():
            shutil.copytree(Path(place, "tests"), scratch / "tests")
        elif source:
            run("git", "-C", place, "archive", "-o", scratch / "tests.tar", revision or f"v{version}", "tests")
        elif SUITES[package].in_sdist:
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
