"""The command line: one module a command."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import TextIO

from compatfix import __version__
from compatfix.core.terminal import printable
from compatfix.errors import CompatfixError

_COMMANDS = {
    "doctor": "doctor",
    "explain": "explain",
    "run": "run",
    "diff": "diff",
    "repair": "repair",
    "try": "trying",
    "migrate": "migrate",
}  # and their modules


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="compatfix", description="Find and fix the training bugs of transformers, accelerate and TRL."
    )
    parser.add_argument("--version", action="version", version=f"compatfix {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    words = list(sys.argv[1:] if argv is None else argv)
    for name in [one for one in _COMMANDS if [one] == words[:1]] or _COMMANDS:  # each imports what only it needs
        importlib.import_module(f"{__name__}.{_COMMANDS[name]}").register(commands)
    if words[:1] == ["explain"] and words[1:2] not in ([], ["-h"], ["--help"], ["--"]):
        words.insert(1, "--")  # it may be asked about a flag
    try:
        if words[:1] in (["run"], ["try"]) and words[1:2] not in (["-h"], ["--help"]):
            # argparse would take the command's own options for ours.
            return importlib.import_module(f"{__name__}.{_COMMANDS[words[0]]}").launch(words[1:])  # type: ignore[no-any-return]
        return _answer(parser, words)
    except CompatfixError as error:
        return _refuse(str(error))
    except KeyboardInterrupt:
        return 130


def _answer(parser: argparse.ArgumentParser, words: list[str]) -> int:
    """The answer is collected and then written, so that a failure to write is told from any other."""
    if sys.stdout is None:
        raise CompatfixError("cannot write the answer: standard output is closed")
    answer = _Answer(sys.stdout.isatty())
    try:
        with redirect_stdout(answer):
            options = parser.parse_args(words)
            status: int = options.main(options)
    except SystemExit:  # argparse's, after --help too
        if failed := _write(answer.getvalue()):
            return failed
        raise
    return _write(answer.getvalue()) or status


class _Answer(io.StringIO):
    def __init__(self, for_terminal: bool) -> None:
        super().__init__()
        self.for_terminal = for_terminal

    def isatty(self) -> bool:
        return self.for_terminal


def _write(text: str) -> int:
    """0, or the exit status for an output that does not take the text."""
    try:
        if hasattr(sys.stdout, "reconfigure"):
            sys.stdout.reconfigure(errors="backslashreplace")
        sys.stdout.write(text)
        sys.stdout.flush()
    except OSError as error:
        _discard(sys.stdout)
        return 141 if isinstance(error, BrokenPipeError) else _refuse(f"cannot write the answer: {error.strerror}")
    return 0


def _refuse(message: str) -> int:
    try:
        if sys.stderr is not None:
            print(f"compatfix: {printable(message)}", file=sys.stderr, flush=True)
    except OSError:
        _discard(sys.stderr)
    return 2


def _discard(stream: TextIO) -> None:
    """Python flushes again as it exits, and would complain again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
