"""Measure which releases of TRL or PEFT import and train beside the installed transformers and accelerate.

    python -m tools.pairs trl 0.7.10 0.9.6 [--stock]

Run it in the environment of the stack. Each release is tried in a fork, ahead of the installed one on the path.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import os
import sys
import warnings

import compatfix
from tools import surface


def _try(package: str, version: str, stock: bool) -> str:
    sys.path.insert(0, str(surface.unpacked(package, version).resolve()))
    if not stock:
        compatfix.apply()
    steps = importlib.import_module("compatfix.probes.kit.pairs").STEPS[package]
    results = []
    for name, step in steps.items():
        try:
            step()
            results.append(f"{name} ok")
        except Exception as error:
            results.append(f"{name} {type(error).__name__}: {' '.join(str(error).split())[-170:]}")
    return " | ".join(results)


def main() -> None:
    """Print one line for each release."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("package", choices=("trl", "peft"))
    parser.add_argument("versions", nargs="+")
    parser.add_argument("--stock", action="store_true", help="without compatfix")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    shared = ["torch._dynamo", "datasets"]
    if options.package == "trl":  # Trainer imports PEFT, so it is shared only while PEFT stays the same
        shared += ["transformers.trainer", "transformers.models.llama.modeling_llama"]
    for module in shared:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    for version in options.versions:
        if os.fork() == 0:
            with contextlib.redirect_stdout(sys.stderr):
                line = _try(options.package, version, options.stock)
            print(f"{options.package} {version}: {line}", flush=True)
            os._exit(0)
        os.wait()


if __name__ == "__main__":
    main()
