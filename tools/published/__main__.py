"""Compare published model code, with compatfix applied, with what it gave on the release that it was written for.

    python -m tools.published SOURCES [--release VERSION] [--fresh] [NAME ...]

SOURCES holds one folder for each family of families.py, with that family's files. Their code is run, so read it first.
Needs uv. It exits 1 if a family gives other numbers without an error.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from compatfix.core.releases import NEWEST_TESTED

from ..stacks import TORCH, of_its_time
from .families import BY_NAME, Family

_ROOT = Path(__file__).parents[2]
HOME = _ROOT / ".sweep" / "published"
# torch comes from the index, since timm needs torchvision, which crashes with any other build of torch.
_NEEDS = (TORCH, "wrapt", "einops", "sentencepiece==0.2.0", "tiktoken", "protobuf", "timm", "setuptools<80")
_TOLERANCE = 1e-3  # of the norm
Results = dict[str, dict[str, Any]]


def _python(release: str) -> Path:
    home = HOME / "environments" / release
    if not (home / "ready").exists():
        pins = [f"{package}=={version}" for package, version in of_its_time(release).items()]
        subprocess.run(["uv", "-q", "venv", "--clear", "--python", sys.executable, home], check=True)
        subprocess.run(["uv", "-q", "pip", "install", "--python", home, *_NEEDS, *pins], check=True)
        (home / "ready").touch()
    return home / "bin" / "python"


def _run(verb: str, release: str, sources: Path, names: list[str]) -> None:
    results = HOME / (release if verb == "read" else "expected")
    results.mkdir(parents=True, exist_ok=True)
    for name in names:
        (results / f"{name}.json").unlink(missing_ok=True)
    command = [_python(release), "-m", "tools.published.measuring", verb, sources, HOME / "models", results, *names]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1"}
    with open(HOME / f"{verb}-{release}.log", "w") as log:
        subprocess.run(command, cwd=_ROOT, env=environment, stdout=log, stderr=log, check=True)


def _results(folder: str, name: str) -> Results:
    path = HOME / folder / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def _agrees(expected: list[Any], found: list[Any]) -> bool:
    if not isinstance(expected[0], float) or len(expected) != len(found):
        return expected == found
    return math.dist(expected, found) <= _TOLERANCE * math.hypot(*expected)


def _report(family: Family, release: str) -> tuple[bool, bool]:
    """Print a family's line. Returns whether it matches, and whether it differs without an error."""
    found = _results(release, family.name)
    expected = {check: one["value"] for check, one in _results("expected", family.name).items() if "value" in one}
    errors, differing = {}, []
    for check, value in expected.items():
        if "value" not in (result := found.get(check, {"error": "the process died"})):
            errors.setdefault(result["error"], []).append(check)
        elif not _agrees(value, result["value"]):
            differing.append(check)
    if not expected:
        errors[f"it does not run on {family.release}"] = ["all"]
    matches = not errors and not differing
    print(f"{family.name:14} {family.release:7}", f"matches in {', '.join(expected)}" if matches else "does NOT match")
    for error, checks in {**errors, **({"other numbers, without an error": differing} if differing else {})}.items():
        print(f"    {', '.join(checks)}: {error}")
    return matches, bool(differing)


def main() -> int:
    """A check that fails on the family's own release is left out. The logs are in .sweep/published."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sources", type=lambda path: Path(path).resolve())
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--release", default=NEWEST_TESTED["transformers"], help="the transformers release to test")
    parser.add_argument("--fresh", action="store_true", help="measure the earlier releases again")
    options = parser.parse_intermixed_args()
    names = options.names or list(BY_NAME)
    for name in names:
        if name not in BY_NAME:
            parser.error(f"there is no family {name}; choose from {', '.join(BY_NAME)}")
        if not (options.sources / name).is_dir():
            parser.error(f"{options.sources / name} is missing; it should hold the files of {BY_NAME[name].source}")
    if not shutil.which("uv"):
        parser.error("uv is not on the PATH; install it with `pip install uv`")
    unmeasured = [BY_NAME[name] for name in names if options.fresh or not _results("expected", name)]
    for family in unmeasured:
        shutil.rmtree(HOME / "models" / family.name, ignore_errors=True)
    try:
        for release in sorted({family.release for family in unmeasured}):
            _run("write", release, options.sources, [one.name for one in unmeasured if one.release == release])
        _run("read", options.release, options.sources, names)
    except subprocess.CalledProcessError as error:
        parser.error(f"{' '.join(map(str, error.cmd[:4]))} failed; the logs are in {HOME}")
    matching, silent = zip(*(_report(BY_NAME[name], options.release) for name in names))
    print(f"{sum(matching)} of {len(names)} match on {options.release}; {sum(silent)} differ without an error.")
    return int(any(silent))


if __name__ == "__main__":
    sys.exit(main())
