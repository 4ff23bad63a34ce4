"""Examples have a stop token among their labels. Blocks of a corpus, which are cut anywhere, need none."""

from __future__ import annotations

from compatfix.runs.batches import IGNORED
from compatfix.watch.rows import Row, leading
from compatfix.watch.seen import Seen

_ENOUGH = 6  # rows


def breach(seen: Seen) -> str | None:
    """The warning, if no row has one."""
    text, rows = seen.text, [row for row in seen.scored if row.mask and _answer(row)]
    if not text.causal or not text.stops or len(rows) < _ENOUGH:
        return None
    answers = [_answer(row) for row in rows]
    # A chat format may end a turn with a token of its own, or with the same words every time.
    marks = text.special - {text.unknown, text.pad}
    if any(text.stops & {*one} or marks & {*one[-3:]} for one in answers):
        return None
    if len({tuple(one[-2:]) for one in answers}) == 1 or max(map(len, answers)) == 1:
        return None
    lengths = [len(row.attended) - leading(row.attended[::-1], text.pad) for row in rows]
    prompted = [leading((one for one, on in zip(row.labels, row.mask) if on), IGNORED) > 1 for row in rows]
    if 2 * sum(length < max(lengths) or prompt for length, prompt in zip(lengths, prompted)) < len(rows):
        return None
    if any(text.stops & {*row.attended[1:]} and length == len(row.attended) for row, length in zip(rows, lengths)):
        cause = "The rows hold one, and its label is masked. Give it its own id as the label, and mask only the padding"
    elif min(lengths) == max(lengths):
        cause = "Every row is as long as the limit, so their ends are cut off. Raise `max_length`"
    else:
        cause = "The tokenizer adds none. Append it: `text + tokenizer.eos_token`"
    return f"0 of {len(rows)} rows have a stop token among their labels, so the tuned model will not stop. {cause}."


def _answer(row: Row) -> list[int]:
    return [label for label in row.labels[1:] if label != IGNORED]
