"""`--from`, for doctor and `migrate`: the old stack, and the list of what an upgrade changes in some code."""

from __future__ import annotations

import os
from collections.abc import Sequence

from compatfix.core.terminal import show
from compatfix.core.versions import Unpinned, parse
from compatfix.doctor import pins
from compatfix.errors import CompatfixError
from compatfix.source.migrating.changes import Change

FROM_HELP = "the release of transformers that the code was written for, or a file with its old pins, as for -r"


def old_stack(given: str) -> dict[str, str | None]:
    """Of a range of versions, the newest counts, as an installer would have chosen it."""
    if parse(given) and not os.path.exists(given):
        return {"transformers": given}
    if not os.path.exists(given) and given != "-":
        raise CompatfixError(f"--from takes a version such as 4.47.1, or a file of pins; there is no file {given}")
    stack = pins.read_stack([given])
    newest = {name: (pin.candidates or [None])[-1] if isinstance(pin, Unpinned) else pin for name, pin in stack.items()}
    if not newest.get("transformers"):
        raise CompatfixError(f"{given} does not say which release of transformers the code was written for")
    return newest


def show_changes(changes: Sequence[Change], verb: str) -> None:
    """What needs the user comes last, where it is seen."""
    made, left = ([change for change in changes if (change.edit is None) == is_left] for is_left in (False, True))
    for title, group, colour in ((verb, made, ""), ("Left for you to check:", left, "yellow")):
        if group:
            show(f"{title} {len(group)} place{'s' * (len(group) > 1)}.", colour="bold")
        for change in group:
            show(f"{change.place}: {change.text.rstrip('.')}.", 2, colour, 2)
    if not changes:
        show("No known change concerns this code. `compatfix try` compares what it really does.")


def as_json(changes: Sequence[Change]) -> dict[str, object]:
    """The key that `--from` adds to doctor's JSON."""
    fields = ("file", "cell", "line", "text")
    return {
        "changes": [
            {**{name: getattr(change, name) for name in fields}, "rewritten": change.edit is not None}
            for change in changes
        ]
    }
