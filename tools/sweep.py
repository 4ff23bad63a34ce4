"""Run every probe on every release, and again patched where it has the bug, and compare with the records.

    python -m tools.sweep [--jobs N] [--fresh] [--again FIX_ID] [--only FIX_ID] [--page] [TEXT ...]

Needs uv. Results are kept in .sweep/, each with a hash of the code that it depends on, so a sweep repeats only what
has changed. It exits 1 where a record's range and the observed behaviour differ. A full sweep that agrees
rewrites docs/releases.md.
"""

from __future__ import annotations

import argparse
import json
import os
import queue
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from compatfix.core import catalogue
from compatfix.core.versions import PACKAGES, Stack
from compatfix.doctor import verification

from . import expectations, fingerprint, release_page
from .stacks import BOUNDARIES, EVERY_RELEASE, Pins

HOME = Path(__file__).parents[1] / ".sweep"
_VERSIONS = (
    "import json, importlib.metadata as m; print(json.dumps({d.name.lower(): d.version for d in m.distributions()}))"
)


def _uv(*words: object) -> None:
    subprocess.run(["uv", "--quiet", *map(str, words)], check=True, capture_output=True, text=True)


def _install(pins: Pins, worker: int) -> tuple[str, dict[str, str | None]]:
    """Each worker keeps one environment a base and swaps releases in it, so torch is compiled to bytecode once."""
    home = HOME / "environments" / re.sub(r"[^\w.]+", "-", " ".join([*pins.base, str(worker)]))
    python = str(home / "bin" / "python")
    if not Path(python).exists():
        _uv("venv", "--python", sys.executable, home)
    links = ["--find-links", os.environ["PIP_FIND_LINKS"]] if os.environ.get("PIP_FIND_LINKS") else []
    wanted = [f"{package}=={version}" for package, version in pins.versions.items()]
    _uv("pip", "install", "--exact", "--python", python, *links, *pins.base, *wanted, "wrapt")
    found = json.loads(subprocess.check_output([python, "-c", _VERSIONS]))
    return python, {name: found.get(name) or found.get(name.replace("_", "-")) for name in PACKAGES}


def _expected(pins: Pins, stack: Stack, only: list[str]) -> dict[verification.Task, str]:
    fixes = [catalogue.load(one) for one in pins.only] or expectations.runnable(stack)
    expected = expectations.expected([fix for fix in fixes if not only or fix.id in only], stack)
    # That a fix is inert where it is not needed is shown at the boundaries, and in the test matrix.
    inert = () if pins.only else {fix.id for fix in fixes if not fix.affected(stack)}
    return {
        task: one for task, one in expected.items() if task.mode != verification.PATCHED or task.fix_id not in inert
    }


def _key(task: verification.Task) -> str:
    return f"{task.fix_id} {task.mode}"


def _measure(pins: Pins, worker: int, options: argparse.Namespace) -> dict[str, Any]:
    """The stack's results, running only the probes that have no verdict for the code as it is now."""
    path = HOME / "results" / f"{pins.name}.json"
    kept: dict[str, Any] = json.loads(path.read_text()) if path.exists() else {"stack": None, "results": {}}
    results = kept["results"]

    def current(task: verification.Task) -> bool:
        verdict, _, *code = results.get(_key(task), [verification.INCONCLUSIVE, ""])
        forgotten = options.fresh or task.fix_id in options.again
        return not forgotten and verdict != verification.INCONCLUSIVE and code == [fingerprint.of_task(task)]

    def missing(stack: Stack) -> list[verification.Task]:
        return [task for task in _expected(pins, stack, options.only) if not current(task)]

    if kept["stack"] is None or missing(kept["stack"]):
        python, stack = _install(pins, worker)
        if stack != kept["stack"]:  # an unpinned package has moved
            results.clear()
        for task, verdict, measured in verification.run(missing(stack), python=python):
            results[_key(task)] = [verdict, measured, fingerprint.of_task(task)]
        kept["stack"] = stack
        path.with_suffix(".part").write_text(json.dumps(kept, indent=1))
        path.with_suffix(".part").replace(path)
    wanted = _expected(pins, kept["stack"], options.only)
    return {"stack": kept["stack"], "results": {_key(task): results[_key(task)][:2] for task in wanted}}


def _disagreements(pins: Pins, kept: dict[str, Any], only: list[str]) -> list[str]:
    found = []
    for task, wanted in _expected(pins, kept["stack"], only).items():
        verdict, measured = kept["results"][_key(task)]
        found.append(expectations.disagreement(task, wanted, verdict, measured, kept["stack"]))
    return list(filter(None, found))


def _chosen(pins: Pins, options: argparse.Namespace) -> bool:
    named = not options.text or any(text in pins.name for text in options.text)
    return named and not (options.only and pins.only and set(pins.only).isdisjoint(options.only))


def _finished(stacks: list[Pins]) -> list[dict[str, Any]]:
    """The kept results of those stacks that have one for every probe, and agree."""
    found = []
    for pins in stacks:
        path = HOME / "results" / f"{pins.name}.json"
        if path.exists():
            kept = json.loads(path.read_text())
            wanted = list(map(_key, _expected(pins, kept["stack"], [])))
            kept["results"] = {key: kept["results"][key][:2] for key in wanted if key in kept["results"]}
            if len(kept["results"]) == len(wanted) and not _disagreements(pins, kept, []):
                found.append(kept)
    return found


def main() -> int:
    """Sweep, and report."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="*", help="only the stacks whose name holds one of these")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--fresh", action="store_true", help="forget the kept results of these stacks")
    parser.add_argument("--again", action="append", default=[], metavar="FIX_ID", help="forget one fix's results")
    parser.add_argument("--only", action="append", default=[], metavar="FIX_ID", help="run only these fixes' probes")
    parser.add_argument("--page", action="store_true", help="run nothing, and write the page from the kept results")
    options = parser.parse_args()
    if options.page:
        if not (releases := _finished(EVERY_RELEASE)):
            parser.error("no release has been swept")
        release_page.write(releases, _finished(BOUNDARIES))
        return 0
    options.only, options.again = (catalogue.ids(" ".join(given)) for given in (options.only, options.again))
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    (HOME / "results").mkdir(parents=True, exist_ok=True)
    stacks = [one for one in EVERY_RELEASE + BOUNDARIES if _chosen(one, options)]
    workers: queue.Queue[int] = queue.Queue()
    for worker in range(options.jobs):
        workers.put(worker)

    def sweep(pins: Pins) -> dict[str, Any] | None:
        worker = workers.get()
        try:
            kept = _measure(pins, worker, options)
            wrong = _disagreements(pins, kept, options.only)
        except subprocess.CalledProcessError as error:
            wrong = [f"cannot be installed: {error.stderr}"]
        finally:
            workers.put(worker)
        print("\n    ".join([f"{pins.name}: {'DIFFERS' if wrong else 'agrees'}", *wrong]), flush=True)
        return None if wrong else kept

    with ThreadPoolExecutor(options.jobs) as pool:
        outcomes = list(pool.map(sweep, stacks))
    agreeing = [kept for kept in outcomes if kept]
    print(f"{len(agreeing)} of {len(stacks)} stacks agree with the records")
    if not options.only and len(agreeing) == len(EVERY_RELEASE + BOUNDARIES):
        release_page.write(agreeing[: len(EVERY_RELEASE)], agreeing[len(EVERY_RELEASE) :])
    return int(len(agreeing) < len(stacks) or not stacks)


if __name__ == "__main__":
    sys.exit(main())
