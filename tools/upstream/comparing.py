"""Runs one suite stock and patched, and holds the outcomes against each other."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from compatfix.errors import CompatfixError

from .suites import ASSERT_A_FAULT, Suite

_ROOT = Path(__file__).parents[2]
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


class Comparison(NamedTuple):
    """Of the tests that pass stock: how many, and those that then fail, with the fix's id or with the failure."""

    passing: int
    mended: dict[str, str]
    harmed: dict[str, str]


def outcomes(python: str, folder: Path, suite: Suite, patched: bool) -> dict[str, str | None]:
    """For each test, why it did not pass; None if it did. pytest's output stays in the folder."""
    side = "patched" if patched else "stock"
    report, log = folder / f"{side}.xml", folder / f"{side}.log"
    report.unlink(missing_ok=True)
    (folder / "pytest.ini").write_text("[pytest]\ntimeout = 120\n")
    files = [str(file) for pattern in suite.files.split() for file in sorted(folder.glob(f"tests/{pattern}"))]
    if not files:
        raise CompatfixError(f"{folder} has none of the chosen files of tests")
    options = ["-q", "--continue-on-collection-errors", f"--junitxml={report}", "-k", suite.chosen]
    variables = {name: value for name, value in os.environ.items() if not name.startswith("COMPATFIX_")}
    variables |= {**_OFFLINE, "HF_HUB_OFFLINE": str(int(not suite.driver))}
    with log.open("w") as output:
        subprocess.run(
            [python, *["-m", "compatfix", "run"] * patched, "-m", "pytest", *options, *files],
            cwd=folder,
            env={**variables, "PYTHONPATH": str(_ROOT)},
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    if not report.exists():
        raise CompatfixError(f"pytest wrote no report: see {log}")
    found: dict[str, str | None] = {}
    for case in ElementTree.parse(report).iter("testcase"):
        name = f"{case.get('classname')}::{case.get('name')}"
        ends = (one.get("message") or one.tag for one in case if one.tag in ("failure", "error", "skipped"))
        found[name] = found.get(name) or next(ends, None)
    return found


def compare(stock: dict[str, str | None], patched: dict[str, str | None]) -> Comparison:
    """A test that is skipped or missing when patched has not passed."""
    passing = [name for name, failure in stock.items() if failure is None]
    mended, harmed = {}, {}
    for name in passing:
        if failure := patched.get(name, "it did not run"):
            bare = name.partition("[")[0]
            if fix_id := next((fix_id for end, fix_id in ASSERT_A_FAULT.items() if bare.endswith(end)), None):
                mended[name] = fix_id
            else:
                harmed[name] = failure.strip().partition("\n")[0][:200]
    return Comparison(len(passing), mended, harmed)
