"""python -m benchmarks [GROUP ...]: prints a table; exits 1 on a missed target."""

from __future__ import annotations

import importlib
import os
import sys

import compatfix

GROUPS = ("startup", "commands", "calls", "resume", "predicting", "steps", "precision", "recording", "migrating")


def main() -> int:
    """Run the groups that are named, or all."""
    if unknown := set(sys.argv[1:]) - set(GROUPS):
        sys.exit(f"no benchmark {min(unknown)}; there are {', '.join(GROUPS)}")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.update(OMP_NUM_THREADS="1", TRANSFORMERS_VERBOSITY="error", CUDA_VISIBLE_DEVICES="")
    print("| measure | result | target |\n| --- | --- | --- |")
    missed = False
    for group in sys.argv[1:] or GROUPS:
        compatfix.revert()  # or its unpatched processes would inherit the fixes of the group before
        for name, result, target, met in importlib.import_module(f"{__package__}.{group}").figures():
            print(f"| {name} | {result} | {target}{'' if met else ': MISSED'} |", flush=True)
            missed |= not met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
