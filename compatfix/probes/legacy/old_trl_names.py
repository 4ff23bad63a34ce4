"""Read a flag into the arguments of TRL 0.8's example script, which were the first of these names to go."""

from __future__ import annotations

import importlib

import transformers

from compatfix.probes import Finding, crash


def _length() -> int:
    flags = importlib.import_module("trl.commands.cli_utils").SftScriptArguments
    return int(transformers.HfArgumentParser(flags).parse_args(["--max_seq_length", "7"]).max_seq_length)


def probe() -> Finding:
    if error := crash(_length, "SftScriptArguments", "trl.commands"):
        return Finding(True, error)
    return Finding(_length() != 7, f"--max_seq_length 7 is read as {_length()}")
