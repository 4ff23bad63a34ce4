"""Run every probe, unpatched and patched, on every release, and compare with the records.

    python -m tools.sweep [--jobs N] [--fresh] [--again FIX_ID] [TEXT ...]

Needs uv. Results are kept in .sweep/, so a sweep that was stopped goes on where it was. It exits 1 where a
record's range and the observed behaviour differ. A full sweep that agrees rewrites docs/releases.md.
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
from compatfix.core.versions import PACKAGES
from compatfix.doctor import verification

from . import expectations, release_page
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


def _expected(pins: Pins, stack: dict[str, str | None]) -> dict[verification.Task, str]:
    fixes = [catalogue.find(one) for one in pins.only] or expectations.runnable(stack)
    return expectations.expected(fixes, stack)


def _measure(pins: Pins, worker: int, again: list[str]) -> dict[str, Any]:
    """The stack's results, running only the probes that have none yet."""
    path = HOME / "results" / f"{pins.name}.json"
    kept: dict[str, Any] = json.loads(path.read_text()) if path.exists() else {"stack": None, "results": {}}
    results = {key: value for key, value in kept["results"].items() if key.split()[0] not in again}

    def missing(stack: Any) -> list[verification.Task]:
        return [task for task in _expected(pins, stack) if f"{task.fix_id} {task.mode}" not in results]

    if kept["stack"] is None or missing(kept["stack"]):
        python, stack = _install(pins, worker)
        for task, verdict, measured in verification.run(missing(stack), python=python):
            results[f"{task.fix_id} {task.mode}"] = [verdict, measured]
        kept = {"stack": stack, "results": results}
        path.with_suffix(".part").write_text(json.dumps(kept, indent=1))
        path.with_suffix(".part").replace(path)
    return kept


def _disagreements(pins: Pins, kept: dict[str, Any]) -> list[str]:
    found = []
    for task, wanted in _expected(pins, kept["stack"]).items():
        verdict, measured = kept["results"][f"{task.fix_id} {task.mode}"]
        found.append(expectations.disagreement(task, wanted, verdict, measured, kept["stack"]))
    return list(filter(None, found))


def main() -> int:
    """Sweep, and report."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="*", help="only the stacks whose name holds one of these")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--fresh", action="store_true", help="forget the kept results of these stacks")
    parser.add_argument("--again", action="append", default=[], metavar="FIX_ID", help="forget one fix's results")
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    (HOME / "results").mkdir(parents=True, exist_ok=True)
    stacks = [one for one in EVERY_RELEASE + BOUNDARIES if not options.text or any(t in one.name for t in options.text)]
    for pins in stacks if options.fresh else ():
        (HOME / "results" / f"{pins.name}.json").unlink(missing_ok=True)
    workers: queue.Queue[int] = queue.Queue()
    for worker in range(options.jobs):
        workers.put(worker)

    def sweep(pins: Pins) -> dict[str, Any] | None:
        worker = workers.get()
        try:
            kept = _measure(pins, worker, options.again)
            wrong = _disagreements(pins, kept)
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
    if len(agreeing) == len(EVERY_RELEASE + BOUNDARIES):
        release_page.write(agreeing[: len(EVERY_RELEASE)], agreeing[len(EVERY_RELEASE) :])
    return int(len(agreeing) < len(stacks) or not stacks)


if __name__ == "__main__":
    sys.exit(main())
