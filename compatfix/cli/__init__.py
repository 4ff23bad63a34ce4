"""The command line: one module a command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from compatfix import __version__
from compatfix.cli import doctor, explain, run
from compatfix.doctor.terminal import printable
from compatfix.errors import CompatfixError


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="compatfix", description="Find and mend the training faults of transformers, accelerate and TRL."
    )
    parser.add_argument("--version", action="version", version=f"compatfix {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for command in (doctor, explain, run):
        command.register(commands)
    words = list(sys.argv[1:] if argv is None else argv)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if words[:1] == ["run"] and words[1:2] not in (["-h"], ["--help"]):
            return run.launch(words[1:])  # argparse would take the command's own options for ours
        options = parser.parse_args(words)
        status: int = options.main(options)
        sys.stdout.flush()
        return status
    except CompatfixError as error:
        print(f"compatfix: {printable(str(error))}", file=sys.stderr)
        return 2
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
