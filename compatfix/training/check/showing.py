"""One example as the model gets it, and the outcome of each check, for a person to read."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby

from compatfix.core.terminal import show
from compatfix.training.runs.batches import IGNORED
from compatfix.training.watch.rows import Row
from compatfix.training.watch.seen import Seen
from compatfix.verdict import FAILED, NOT_RUN, PASSED, Check

_COLOURS = {"in loss": "green", "masked": "yellow", "padding": "red", "input": ""}
_TOKENS, _RUNS = 120, 24  # that are shown of one run, and the runs of a row


def one_row(seen: Seen) -> None:
    """Print the example with the most padding: each span of loss, masked or padding tokens, decoded."""
    tokenizer = seen.loop.tokenizer
    if not seen.rows:
        return
    row = max(seen.rows, key=lambda one: one.mask.count(0))
    runs = _runs(row)
    show(f"One example as the model gets it, of {len(row.ids)} input tokens:", colour="bold")
    for kind, tokens in runs[:_RUNS]:
        parts = [tokens] if len(tokens) <= _TOKENS else [tokens[: _TOKENS // 2], tokens[-_TOKENS // 2 :]]
        decodes = hasattr(tokenizer, "decode")
        text = " [...] ".join(tokenizer.decode(part) if decodes else " ".join(map(str, part)) for part in parts)
        show(f"{kind:7} {len(tokens):4}  {text}", 2, _COLOURS[kind], 14)
    if len(runs) > _RUNS:
        show(f"and {len(runs) - _RUNS} more spans of tokens", 2)
    print()


def checks(outcomes: Iterable[Check]) -> None:
    """Print a line for each. The verdict has the whole warning of one that failed."""
    outcomes = list(outcomes)
    counts = (
        f"{sum(outcome.status == status for outcome in outcomes)} {status}" for status in (FAILED, PASSED, NOT_RUN)
    )
    show(f"Checks: {', '.join(counts)}.", colour="bold")
    for name, status, detail in outcomes:
        reason = detail.partition("\n")[0].removeprefix(f"{name}: ").removesuffix(".")
        colour = {PASSED: "green", FAILED: "red", NOT_RUN: ""}[status]
        show(f"{status:7}  {name}" + (f": {reason}" if reason else ""), 2, colour, 9)
    print()


def _runs(row: Row) -> list[tuple[str, list[int]]]:
    aligned = len(row.labels) == len(row.ids)

    def kind(place: int) -> str:
        if aligned and row.labels[place] != IGNORED:
            return "in loss"
        return "padding" if row.mask and not row.mask[place] else "masked" if aligned else "input"

    runs = [(name, [row.ids[place] for place in places]) for name, places in groupby(range(len(row.ids)), kind)]
    answer = [] if aligned else [label for label in row.labels if label != IGNORED]  # an encoder-decoder's
    return [*runs, ("in loss", answer)] if answer else runs
