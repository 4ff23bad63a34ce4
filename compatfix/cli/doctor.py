"""`compatfix doctor`: which faults a stack has, and whether `apply()` mends them."""

from __future__ import annotations

import argparse
import sys
from typing import Any

from compatfix.core import versions
from compatfix.core.record import CHOICE
from compatfix.doctor import output
from compatfix.doctor.diagnosis import Diagnosis, diagnose
from compatfix.doctor.output import Proofs
from compatfix.errors import CompatfixError


def register(commands: Any) -> None:
    """Add the command to the parser."""
    parser = commands.add_parser(
        "doctor",
        help="name the faults of the installed releases, or of those in a file",
        epilog="Exit status: 0 if apply() mends every known fault; 1 if one remains or a probe fails patched; "
        "2 for bad usage or input.",
    )
    parser.add_argument("--verify", action="store_true", help="run each fault's probe, unpatched and then patched")
    parser.add_argument("--json", action="store_true", help="print JSON and nothing else")
    parser.add_argument("--strict", action="store_true", help="exit 1 if any fault is or may be present")
    parser.add_argument(
        "-r",
        "--requirement",
        metavar="FILE",
        action="append",
        help="audit a requirements file, a lock file or the output of `transformers env`; - is standard input",
    )
    parser.set_defaults(main=main)


def main(options: argparse.Namespace) -> int:
    """Diagnose, verify if asked, and print."""
    stack: versions.Stack
    if options.requirement and options.verify:
        raise CompatfixError("--verify runs the installed releases, so it cannot be combined with -r")
    if options.requirement:
        from compatfix.doctor.sources import read_stack

        stack = read_stack(options.requirement)
    else:
        stack = versions.installed()
    found = diagnose(stack)
    faults = [one for one in found if one.fix.kind != CHOICE]
    proofs = _verify([one for one in faults if one.affected]) if options.verify else {}
    (output.as_json if options.json else output.as_text)(stack, found, proofs)
    if options.strict and any(one.affected is not False for one in faults):
        return 1
    remains = any(one.affected and not one.mended for one in faults)
    return int(remains or any(proof["patched"][0] == "broken" for proof in proofs.values()))


def _verify(found: list[Diagnosis]) -> Proofs:
    from compatfix.doctor import verification

    modes = (verification.UNPATCHED, verification.PATCHED)
    tasks = [verification.Task.of(one.fix, mode) for one in found for mode in modes]
    proofs: Proofs = {}
    if tasks:
        print(f"Running {len(found)} probes on tiny models, unpatched and patched.", file=sys.stderr, flush=True)
    for done, (task, verdict, measured) in enumerate(verification.run(tasks), 1):
        proofs.setdefault(task.fix_id, {})[task.mode] = (verdict, measured)
        print(f"[{done}/{len(tasks)}] {task.fix_id}, {task.mode}: {verdict}", file=sys.stderr, flush=True)
    return proofs
