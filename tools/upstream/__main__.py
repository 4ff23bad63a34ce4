"""Run upstream's tests stock and patched, offline on the CPU, and exit 1 if one passes only stock.

Needs uv, pip and git. The environments, the tests and pytest's output are kept in .sweep/upstream/.
"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from compatfix.errors import CompatfixError

from ..stacks import TORCH
from . import comparing, fetching
from .suites import NEEDS, STACKS, SUITES

HOME = Path(__file__).parents[2] / ".sweep" / "upstream"


def _environment(stack: str) -> str:
    python = HOME / stack / "environment" / "bin" / "python"
    if not python.exists():
        fetching.run("uv", "venv", "--python", sys.executable, python.parents[1])
    links = ["--find-links", os.environ["PIP_FIND_LINKS"]] if os.environ.get("PIP_FIND_LINKS") else []
    pins = [f"{package}=={version}" for package, version in STACKS[stack].items()]
    fetching.run("uv", "pip", "install", "--python", python, *links, TORCH, *pins, *NEEDS)
    return str(python)


def _source(text: str) -> tuple[str, str]:
    package, _, place = text.partition("=")
    if package not in SUITES or not os.path.isdir(place.partition("@")[0]):
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(SUITES)}, then = and a folder")
    return package, place


def _is_unharmed(options: argparse.Namespace, python: str, package: str) -> bool:
    version, source = STACKS[options.stack][package], dict(options.source).get(package)
    folder = HOME / options.stack / f"{package}-{'given' if source else version}"
    fetching.tests(package, version, source, folder)
    suite = SUITES[package]._replace(chosen=options.k) if options.k else SUITES[package]
    stock, patched = (comparing.outcomes(python, folder, suite, side) for side in (False, True))
    found = comparing.compare(stock, patched)
    if not found.passing:
        raise CompatfixError(f"no test of {package} passes stock: see {folder / 'stock.log'}")
    print(
        f"{package} {version}: {found.passing} of {len(stock)} pass stock. Patched, {len(found.mended)} of those "
        f"assert a mended fault, and {len(found.harmed)} fail."
    )
    lines = [f"  {name}: {fix_id}" for name, fix_id in found.mended.items()]
    lines += [f"  FAILS {name}: {failure}" for name, failure in found.harmed.items()]
    print("".join(f"{line}\n" for line in lines), end="", flush=True)
    return not found.harmed


def main(words: list[str] | None = None) -> int:
    """0, 1 for a new failure, or 2 where the tests could not be run."""
    parser = argparse.ArgumentParser(prog="python -m tools.upstream", description=__doc__)
    parser.add_argument("stack", nargs="?", default="newest", choices=list(STACKS))
    parser.add_argument("--only", action="append", choices=list(SUITES), help="only this package's tests")
    parser.add_argument(
        "--source",
        action="append",
        default=[],
        type=_source,
        metavar="PACKAGE=FOLDER[@REVISION]",
        help="take its tests from a checkout, or from a git directory at the release's tag or this revision",
    )
    parser.add_argument("-k", metavar="EXPRESSION", help="choose the tests as pytest does")
    options = parser.parse_args(words)
    try:
        python = _environment(options.stack)
        return int(False in [_is_unharmed(options, python, package) for package in options.only or SUITES])
    except CompatfixError as error:
        print(f"upstream: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
