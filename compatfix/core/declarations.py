"""Declarations about a loss that are made outside the script: by a variable, or by the flag of `run` that sets it."""

from __future__ import annotations

import os

from compatfix.errors import CompatfixError

LOSS, SHIFTS, CHECK = "COMPATFIX_LOSS", "COMPATFIX_SHIFTS_LABELS", "COMPATFIX_CHECK"
SCRATCH = "COMPATFIX_SCRATCH"  # a recording's own folder, where its record goes too
CHECKED = "COMPATFIX_CHECKED"  # the file by which `run --check` learns that a trainer was checked
_YES_OR_NO = {**dict.fromkeys(("yes", "1", "true", "on"), True), **dict.fromkeys(("no", "0", "false", "off"), False)}
_MEANINGS = {LOSS: {"scaled": True, "mean": False}, SHIFTS: _YES_OR_NO, CHECK: _YES_OR_NO}


def meaning(variable: str, text: str, given_as: str) -> bool | None:
    """What the text says; None if it is empty."""
    meanings, word = _MEANINGS[variable], text.strip().lower()
    if word and word not in meanings:
        choices = (next(one for one in meanings if meanings[one] is value) for value in (True, False))
        raise CompatfixError(f"{given_as} takes {' or '.join(choices)}, not {text!r}")
    return meanings.get(word)


def read(variable: str) -> bool | None:
    """LOSS stands for `loss_is_scaled_for_ga`, and SHIFTS for `loss_shifts_labels`."""
    return meaning(variable, os.environ.get(variable, ""), variable)


def validate() -> None:
    """Raise for a variable with a value that it cannot have."""
    for variable in _MEANINGS:
        read(variable)
