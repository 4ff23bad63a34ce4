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


def _is_unharmed(options: argparse.Namespace, python: str, name: str) -> bool:
    suite, source = SUITES[name], dict(options.source).get(name)
    version = STACKS[options.stack][suite.package]
    folder = HOME / options.stack / f"{name}-{'given' if source else version}"
    fetching.tests(suite, version, source, folder)
    if chosen := options.k or (options.quick and suite.quick):
        suite = suite._replace(chosen=f"({suite.chosen}) and ({chosen})")
    stock, patched = (comparing.outcomes(python, folder, suite, side) for side in (False, True))
    found = comparing.compare(stock, patched)
    if not found.passing:
        raise CompatfixError(f"no test of {name} passes stock: see {folder / 'stock.log'}")
    print(
        f"{name}, {suite.package} {version}: {found.passing} of {len(stock)} pass unpatched. Patched, "
        f"{len(found.mended)} of those assert a bug that is fixed, and {len(found.harmed)} fail."
    )
    lines = [f"  {test}: {fix_id}" for test, fix_id in found.mended.items()]
    lines += [f"  FAILS {test}: {failure}" for test, failure in found.harmed.items()]
    print("".join(f"{line}\n" for line in lines), end="", flush=True)
    return not found.harmed


def main(words: list[str] | None = None) -> int:
    """0, 1 for a new failure, or 2 where the tests could not be run."""
    parser = argparse.ArgumentParser(prog="python -m tools.upstream", description=__doc__)
    parser.add_argument("stack", nargs="?", default="newest", choices=list(STACKS))
    parser.add_argument("--only", action="append", choices=list(SUITES), help="only this suite")
    parser.add_argument(
        "--source",
        action="append",
        default=[],
        type=_source,
        metavar="SUITE=FOLDER[@REVISION]",
        help="take its tests from a checkout, or from a git directory at the release's tag or this revision",
    )
    parser.add_argument("-k", metavar="EXPRESSION", help="choose the tests as pytest does")
    parser.add_argument("--quick", action="store_true", help="the part that CI runs, in this environment")
    options = parser.parse_args(words)
    chosen = options.only or [name for name, suite in SUITES.items() if suite.quick or not options.quick]
    if options.stack != "newest":
        chosen = [name for name in chosen if not SUITES[name].driver]  # it is written for the newest mixins
    try:
        python = sys.executable if options.quick else _environment(options.stack)
        return int(False in [_is_unharmed(options, python, name) for name in chosen])
    except CompatfixError as error:
        print(f"upstream: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
