"""Pairs the calls of two records, and finds the first pair that differs. This needs no torch."""

from __future__ import annotations

import math
import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

from compatfix.comparing import comparing
from compatfix.comparing.calls import Entry, Leaves
from compatfix.comparing.comparing import Difference

Pair = tuple[Entry, Entry]
Leaf = dict[str, Any]
_ASKED_FOR = (".attentions", ".hidden_states", ".scores", ".logits", ".loss", ".offset_mapping")
_GENERATING = ("pipeline()", "generation")
_HALF = ("bfloat16", "float16")


class Outcome(NamedTuple):
    """The `pair` in which a difference was `found`, the pairs that `agreed` before it, and what was no difference."""

    found: Difference | None
    pair: Pair | None
    agreed: list[Pair]
    remarks: list[str]


def paired(ours: list[Entry], theirs: list[Entry]) -> list[Pair]:
    """In A's order. A call goes by its line of source and its inputs, or by that line, or else by its turn."""
    keys: tuple[Callable[[Entry], object], ...] = (
        lambda call: (call["what"], call["source"], str(call.get("given"))),
        lambda call: (call["what"], call["source"]),
        lambda call: call["what"],
    )
    partners: dict[int, int] = {}
    for key in keys:
        waiting, taken = defaultdict[object, deque[int]](deque), set(partners.values())
        for place in (place for place in range(len(theirs)) if place not in taken):
            waiting[key(theirs[place])].append(place)
        for place, call in enumerate(ours):
            if place not in partners and waiting[key(call)]:
                partners[place] = waiting[key(call)].popleft()
    return [(ours[place], theirs[partners[place]]) for place in sorted(partners)]


def first(pairs: list[Pair], dtypes_in_training: tuple[str, ...] = ()) -> Outcome:
    """Randomly initialized weights count only once a result differs: the program may replace them, or not use them."""
    agreed: list[Pair] = []
    remarks: list[str] = []
    redrawn: tuple[Difference, Pair] | None = None
    has_tied, ignored = False, set[str]()
    for place, pair in enumerate(pairs):
        ours, theirs = pair
        found = _raised(ours, theirs) if "raised" in ours or "raised" in theirs else None
        if "weights" in ours and "weights" in theirs:
            used = [
                (a["dtype"], b["dtype"]) for a, b in pairs[place:] if "result" in a and "dtype" in a and "dtype" in b
            ]
            found = _weights(ours, theirs, [*used, *filter(None, [dtypes_in_training])])
            if found and found.redrawn:
                remarks.append(f"{found.place}: randomly initialized weights differ: {found.names[0]}")
                ignored |= {".pooler_output"} if (is_pooler := all("pooler" in name for name in found.names)) else set()
                redrawn, found = redrawn if is_pooler else redrawn or (found, pair), None
        elif "result" in ours and "result" in theirs:
            found = _result(ours, theirs, ignored)
            if found and has_tied and (other_input(pair) is not None or (ours["what"], ours["stage"]) == _GENERATING):
                continue
            if found and (tie := _near_tie(ours, theirs)):
                remarks.append(f"{found.place}: {tie}. What follows from that token is not compared")
                has_tied, found = True, None
            remarks += _other_fields(ours, theirs)
        if found:
            is_downstream = redrawn and found.stage in ("outputs", "generation") and other_input(pair) is None
            return Outcome(*(redrawn if redrawn and is_downstream else (found, pair)), agreed, remarks)
        agreed.append(pair)
    return Outcome(None, None, agreed, list(dict.fromkeys(remarks)))


def _at(call: Entry, what: str, *names: str) -> Difference:
    return Difference(call["stage"], 0, what, names, place=call["place"])


def _raised(ours: Entry, theirs: Entry) -> Difference | None:
    if "raised" in ours and "raised" in theirs:
        return None
    side, call = ("A", ours) if "raised" in ours else ("B", theirs)
    return _at(ours, f"{call['what']} raises only in {side}: {call['raised']}", "raised")


def _weights(ours: Entry, theirs: Entry, used_in: list[tuple[str, ...]]) -> Difference | None:
    """A dtype does not count if the program casts both models to one before it runs them."""
    if ours["dtype"] != theirs["dtype"] and not (used_in and all(len(set(dtypes)) == 1 for dtypes in used_in)):
        return _at(ours, f"the model is {ours['dtype']} in A and {theirs['dtype']} in B", "dtype")
    found = comparing.of_weights(ours, theirs, 1e-5 if ours["dtype"] == theirs["dtype"] else 2**-7)
    return found and found._replace(place=ours["place"])


def _tolerance(*calls: Entry) -> float:
    """Of a float result's size. After an optimizer step, the weights themselves agree less closely."""
    if any(call.get("dtype") in _HALF or call.get("is_coarse") for call in calls):
        return 0.05
    return 1e-2 if any(call["step"] for call in calls) else 1e-4


def _result(ours: Entry, theirs: Entry, ignored: set[str]) -> Difference | None:
    a, b = ours["result"], theirs["result"]
    for path in sorted(a.keys() | b.keys(), key=lambda path: (path not in ("", ".input_ids"), path == "...", path)):
        name = f"{path.removeprefix('.')} of {ours['what']}" if path else f"the result of {ours['what']}"
        if path in ignored:
            continue
        if path in a and path in b:
            if text := _leaf(a[path], b[path], _tolerance(ours, theirs)):
                return _at(ours, f"{'a later part of ' + ours['what'] if path == '...' else name} {text}", path)
        elif path in _ASKED_FOR:
            return _at(ours, f"only {'A' if path in a else 'B'} has {name}", path)
    return None


def _other_fields(ours: Entry, theirs: Entry) -> Iterator[str]:
    """A field that only one run has, such as token types of zero, shows in a later result if it matters."""
    for side, a, b in (("A", ours["result"], theirs["result"]), ("B", theirs["result"], ours["result"])):
        if "..." not in a and "..." not in b and a.get("", {}).get("type") == b.get("", {}).get("type"):
            for path in sorted(path for path in a.keys() - b.keys() if path[1:].isidentifier()):
                yield f"{ours['place']}: only in {side} does {ours['what']} return {path[1:]}"


def other_input(pair: Pair) -> str | None:
    """The path of the first argument that differs, if one does."""
    a, b = (call.get("given", {}) for call in pair)
    return next((path for path in a if path in b and _leaf(a[path], b[path], _tolerance(*pair))), None)


def _leaf(a: Leaf, b: Leaf, tolerance: float) -> str | None:
    if a["type"] != b["type"]:
        return f"is of type {a['type']} in A and {b['type']} in B"
    if parting := next(_partings(a, b), None):
        return _token_text(a, b, *parting)
    if a.get("shape") != b.get("shape"):
        return f"has {'length' if a['type'] == 'list' else 'shape'} {a.get('shape')} in A and {b.get('shape')} in B"
    if a.get("value") != b.get("value"):
        return f"is {a.get('value')} in A and {b.get('value')} in B"
    if a.get("text", "") != b.get("text", ""):
        start = max(len(os.path.commonprefix([a.get("text", ""), b.get("text", "")])) - 15, 0)
        shown = ["..." * bool(start) + leaf.get("text", "")[start : start + 50] for leaf in (a, b)]
        return f"is {shown[0]!r} in A and {shown[1]!r} in B"
    if a.get("digest") != b.get("digest"):
        return "has other values"
    numbers = a.get("number", math.inf), b.get("number", math.inf)
    if not math.isclose(*numbers, rel_tol=10 * tolerance if tolerance < 1e-3 else tolerance, abs_tol=tolerance / 10):
        return f"is {numbers[0]:.6g} in A and {numbers[1]:.6g} in B"
    gap = comparing.relative_gap(a["sketch"], b["sketch"]) if "sketch" in a and "sketch" in b else 0
    return None if gap <= tolerance else f"differs by {100 * gap:.3g}%" if gap < math.inf else "has NaN in one run"


def _partings(a: Leaf, b: Leaf) -> Iterator[tuple[int, int]]:
    """Each sequence that differs, with the position of its first other token."""
    for sequence, rows in enumerate(zip(a.get("ids", ()), b.get("ids", ()))):
        if rows[0] != rows[1] and a.get("digest") != b.get("digest"):
            tokens = enumerate(zip_longest(*(row.split() for row in rows)))
            yield sequence, next(position for position, (ours, theirs) in tokens if ours != theirs)


def _token_text(a: Leaf, b: Leaf, sequence: int, position: int) -> str:
    def token(leaf: Leaf) -> str:
        ids = leaf["ids"][sequence].split()
        if position >= len(ids):
            return "the end"
        return (
            f"{leaf['pieces'][sequence].split(' ')[position]!r} ({ids[position]})"
            if "pieces" in leaf
            else ids[position]
        )

    where = f" of sequence {sequence + 1}" * (len(a["ids"]) > 1)
    return f"differs at token {position + 1}{where}: {token(a)} in A and {token(b)} in B"


def _near_tie(ours: Entry, theirs: Entry) -> str | None:
    """If every sequence that differs does so first where A had B's token as a close second."""
    results: list[Leaves] = [call["result"] for call in (ours, theirs)]
    a, b = (result.get(".sequences", result.get("", {})) for result in results)
    partings, widest = list(_partings(a, b)), 2**-6 if _tolerance(ours, theirs) >= 0.05 else 1e-5
    if not partings or ours.get("settings") != theirs.get("settings") or other_input((ours, theirs)) is not None:
        return None
    for sequence, position in partings:
        second, gap = ours.get("ties", {}).get(f"{sequence} {position}", (None, math.inf))
        if gap > widest or [str(second)] != b["ids"][sequence].split()[position : position + 1]:
            return None
    return f"rounding tips a near tie in greedy search, so the output {_token_text(a, b, *partings[0])}"
