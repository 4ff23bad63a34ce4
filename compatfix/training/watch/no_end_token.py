"""Examples have a stop token among their labels. Blocks of a corpus, which are cut anywhere, need none."""

from __future__ import annotations

import re
from itertools import permutations

from compatfix.training.runs.batches import IGNORED
from compatfix.training.watch.rows import Row, leading
from compatfix.training.watch.seen import Breach, Seen, need

ENOUGH, _COMPARED = 6, 24  # examples
_OVERLAP = 4  # tokens
_IN_A_SENTENCE = re.compile(r" [a-z]|[,.;)]")  # how a first token may be spelt


def breach(seen: Seen) -> Breach | None:
    """If no example has one."""
    rows, text = [row for row in seen.next_token() if row.mask and _answer(row)], seen.with_tokenizer()
    need(text.stops, "the tokenizer and the model name no stop token")
    answers = [_answer(row) for row in rows]
    # A chat format may end a turn with a token of its own, or with the same words every time.
    marks = text.special - {text.unknown, text.pad}
    if any(text.stops & {*answer} or marks & {*answer[-3:]} for answer in answers):
        return None
    need(len(rows) >= ENOUGH, f"it needs {ENOUGH} examples, and saw {len(rows)}")
    if len({tuple(answer[-2:]) for answer in answers}) == 1 or max(map(len, answers)) == 1:
        return None
    lengths = [len(row.attended) - leading(row.attended[::-1], text.pad) for row in rows]
    prompted = [leading((one for one, on in zip(row.labels, row.mask) if on), IGNORED) > 1 for row in rows]
    blocks = 2 * sum(length < max(lengths) or prompt for length, prompt in zip(lengths, prompted)) < len(rows)
    need(not blocks and not _are_windows(rows, seen), "the sequences look like blocks or windows of a corpus")
    if any(text.stops & {*row.attended[1:]} and length == len(row.attended) for row, length in zip(rows, lengths)):
        remedy = (
            "The examples have one, but its label is -100. Give it its own id as the label, and mask only the padding"
        )
    elif min(lengths) == max(lengths):
        remedy = "Every example is truncated at the length limit. Raise `max_length`"
    else:
        remedy = "The tokenizer adds none. Append it: `text + tokenizer.eos_token`"
    wrong = f"none of {len(rows)} examples has a stop token among its labels"
    return Breach(wrong, "The model does not learn to stop", remedy, "windows of a corpus")


def _are_windows(rows: list[Row], seen: Seen) -> bool:
    """Whether a good part of them begin in the middle of a text, or one begins with the end of another."""
    sequences, tokenizer = [row.attended for row in rows[:_COMPARED]], seen.loop.tokenizer
    firsts = [sequence[0] for sequence in sequences]
    words = [tokenizer.decode([one]) for one in firsts if one in range(len(tokenizer))]
    in_a_sentence = sum(bool(_IN_A_SENTENCE.match(word)) for word in words)
    if len(set(firsts)) > 1 and (3 * in_a_sentence >= len(firsts) or seen.text.bos in firsts):
        return True
    starts = [sequence[1:] if sequence[0] == seen.text.bos else sequence for sequence in sequences]
    return any(_continues(later, earlier) for later, earlier in permutations(starts, 2))


def _continues(later: list[int], earlier: list[int]) -> bool:
    places = (at for at in range(1, len(earlier) - _OVERLAP + 1) if earlier[at : at + _OVERLAP] == later[:_OVERLAP])
    return any(len(earlier) - at < len(later) and earlier[at:] == later[: len(earlier) - at] for at in places)


def _answer(row: Row) -> list[int]:
    return [label for label in row.labels[1:] if label != IGNORED]
