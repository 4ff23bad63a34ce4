"""The first stage in which two traces differ. This needs no torch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from compatfix.comparing import privacy
from compatfix.core.tensors import listed

VALUES = ("weights' values", "data's values", "loss", "gradient", "update")  # that only a private record holds
STAGES = ("weights", "data", "loss", "gradient", "update")
KINDS = ("arguments", "run", "config", "adapter", "tokenizer", "collator", "optimizer")  # of settings
_MOST = 256  # groups of tensors, and steps
Part = dict[str, Any]


class Difference(NamedTuple):
    """`what` says it in words. `names` are the fields or tensors, and `ratio` is B's size over A's.

    The tensors may be `redrawn`, with the same spread and other values, or `scaled`, all by that ratio.
    """

    stage: str
    step: int
    what: str
    names: tuple[str, ...] = ()
    ratio: float | None = None
    redrawn: bool = False
    scaled: bool = False
    place: str = ""  # the file and line, if it is in a call


class Precision(NamedTuple):
    """What rounding explains: of a loss, and of a gradient or update, as parts of its size; and a weight's last bit."""

    loss: float
    tensors: float
    bit: float


def precision(*parts: Part) -> Precision:
    """That of the coarser run."""
    runs = [part["settings"]["run"] for part in parts]
    bit = max({"bfloat16": 2**-7, "float16": 2**-10}.get(run["dtype"], 2**-23) for run in runs)
    if bit > 2**-23 or any(run["mixed_precision"] != "no" for run in runs):
        return Precision(0.02, 0.1, bit)
    return Precision(2e-3, 0.02, bit) if any(run["tf32"] for run in runs) else Precision(1e-4, 1e-3, bit)


def has_values(part: Part) -> bool:
    """Whether its trace holds sketches and losses, and not only shapes and counts."""
    return "weights" in part["trace"]


def without_values(part: Part) -> Part:
    """The part with blanks for its values, so that two such differ only in what a record beside weights holds."""
    trace = privacy.outline(part["trace"])
    blank = {"loss": None, **dict.fromkeys(("gradient", "update"), [None] * len(trace["sizes"]))}
    trace.update(weights=["0 0 0 0 0"] * len(trace["sizes"]), steps=[{**step, **blank} for step in trace["steps"]])
    return {**part, "trace": trace}


def validate(part: Part) -> None:
    """Raise one of Python's own errors if the part is not of the form that this module and `causes` read."""
    trace, settings, groups = part["trace"], part["settings"], _groups(part["trace"])
    tables = [part["packages"], *(settings[kind] for kind in (*KINDS, "defaults"))]
    numbers = [trace["first_step"], *(settings["run"][name] for name in ("ranks", "gradient_accumulation_steps"))]
    fits = len(groups) == len(trace["sizes"]) <= _MOST and all(
        len(group.weights) == 5 and group.sampled >= 0 for group in groups
    )
    fits &= all(isinstance(table, dict) for table in tables) and all(
        isinstance(one, str) for one in part["packages"].values()
    )
    fits &= all(isinstance(part[name], list) for name in ("applied", "mended")) and len(trace["steps"]) <= _MOST
    for step in trace["steps"]:
        numbers += [step.get(name, 0) for name in ("rate", "bos", "eos")] + [
            0 if step["loss"] is None else float(step["loss"])
        ]
        for stage, length in (("gradient", 5), ("update", 6)):
            fits &= len(step[stage]) == len(groups) and all(len(_numbers(one)) == length for one in step[stage] if one)
        for field in step["data"].values():
            numbers += [
                field.get("count", 0),
                _numbers(field.get("sketch", "0 0 0 0 0"))[4],
                len(", ".join(field["shapes"])),
            ]
            fits &= len(field.get("sketch", "0 0 0 0 0").split()) == 5
    if (
        not fits
        or not precision(part)
        or not all(
            isinstance(number, (int, float)) and not abs(number) > 1e30 for number in numbers if number != math.inf
        )
    ):
        raise ValueError("a value has the wrong type or size")


def steps_compared(part: Part, other: Part) -> int:
    """How many both traces hold."""
    return min(len(part["trace"]["steps"]), len(other["trace"]["steps"]))


def first(one: Part, other: Part) -> Difference | None:
    """None if they are the same as far as both go."""
    targets = [part["settings"]["adapter"].get("target_modules") for part in (one, other)]
    if targets[0] != targets[1] and (names := sorted(one["trace"]["sizes"].keys() ^ other["trace"]["sizes"].keys())):
        return _only_one_has(names)  # they were not renamed, though they may be drawn alike
    return next(filter(None, _differences(one["trace"], other["trace"], precision(one, other))), None)


def _numbers(sketch: str) -> list[float]:
    return [float(one) for one in sketch.split()]


def _apart(one: list[float], other: list[float]) -> float:
    """An estimate of the distance between the values behind two sketches."""
    if not all(map(math.isfinite, (one[0], other[0]))):
        return 0 if str(one[0]) == str(other[0]) else math.inf
    return max(abs(one[0] - other[0]), math.dist(one[1:5], other[1:5]) / 2)


def relative_gap(ours: str, theirs: str) -> float:
    """The distance between the values behind two sketches, as a part of their size."""
    a, b = _numbers(ours), _numbers(theirs)
    gap = _apart(a, b)
    return gap / max(a[0], b[0]) if 0 < gap < math.inf else gap


def _exceeds(gap: float, slack: float) -> bool:
    """The slack is NaN where the values are."""
    return bool(gap) and not gap <= slack


class _Group(NamedTuple):
    name: str
    size: int
    sampled: int
    place: int
    weights: list[float]


def _groups(trace: Part) -> list[_Group]:
    sizes = enumerate(zip(trace["sizes"].items(), trace["weights"]))
    return [_Group(name, *map(int, size.split()), place, _numbers(one)) for place, ((name, size), one) in sizes]  # type: ignore[call-arg, arg-type]


def _paired(ours: list[_Group], theirs: list[_Group]) -> tuple[list[tuple[_Group, _Group]], list[_Group], list[_Group]]:
    """Groups of one name, and then those that a release has renamed, by their size and values. Last, what is left."""
    by_name = {one.name: one for one in theirs}
    pairs = [(one, by_name.pop(one.name)) for one in ours if one.name in by_name]
    named, left = {one.name for one, _ in pairs}, []
    for one in (one for one in ours if one.name not in named):
        fitting = [other for other in by_name.values() if other.size == one.size]
        # Norms all start at one and biases at zero, so among equals the name's ending decides, and then the order.
        ranked = [
            (_apart(one.weights, other.weights), -_shared_ending(one.name, other.name), other.place, other.name)
            for other in fitting
        ]
        pairs += [(one, by_name.pop(min(ranked)[-1]))] if ranked else []
        left += [] if ranked else [one]
    return pairs, left, list(by_name.values())


def _shared_ending(one: str, other: str) -> int:
    return next((place for place, (a, b) in enumerate(zip(one[::-1], other[::-1])) if a != b), len(one))


def _differences(part: Part, other: Part, allowed: Precision) -> Iterator[Difference | None]:
    pairs = _paired(_groups(part), _groups(other))[0]
    yield of_weights(part, other)
    for number, (ours, theirs) in enumerate(zip(part["steps"], other["steps"]), 1):
        growth = 1 + 2 * (number - 1)  # of rounding error, as the steps build on each other
        yield _data(number, ours, theirs)
        yield _loss(number, ours["loss"], theirs["loss"], allowed.loss * growth)
        yield _tensors("gradient", number, pairs, ours, theirs, allowed._replace(tensors=allowed.tensors * growth))
        rates = ours.get("rate", 0), theirs.get("rate", 0)
        if not math.isclose(*rates, rel_tol=1e-6):
            yield Difference("update", number, f"the learning rate is {rates[0]:.4g} against {rates[1]:.4g}", ("rate",))
        yield _tensors("update", number, pairs, ours, theirs, allowed._replace(tensors=allowed.tensors * growth))


def _only_one_has(names: list[str]) -> Difference:
    return Difference("weights", 0, f"only one run has {listed(names, 3)}", tuple(names))


def of_weights(ours: Part, theirs: Part, tolerance: float = 1e-5) -> Difference | None:
    """For two traces, or two calls that loaded a model."""
    pairs, *left = _paired(_groups(ours), _groups(theirs))
    # Tensors that a release has only fused or split hold as many values, and show in the loss if they differ.
    if sum(one.size for one in left[0]) != sum(one.size for one in left[1]):
        return _only_one_has([one.name for side in left for one in side])
    if resized := [(one, other) for one, other in pairs if one.size != other.size]:
        sizes = [f"{one.name} has {one.size:,} values against {other.size:,}" for one, other in resized]
        return Difference("weights", 0, listed(sizes, 3), tuple(one.name for one, _ in resized))
    gaps = {
        one.name: _apart(one.weights, other.weights) / (one.weights[0] or other.weights[0] or 1) for one, other in pairs
    }
    names = sorted((name for name, gap in gaps.items() if not gap <= tolerance), key=lambda name: -gaps[name])
    if not names:
        return None
    redrawn = gaps[names[0]] > 0.3 and all(
        math.isclose(one.weights[0], other.weights[0], rel_tol=3 / math.sqrt(one.sampled or 1)) for one, other in pairs
    )
    return Difference("weights", 0, _largest(names, gaps, len(pairs)), tuple(names), redrawn=redrawn)


def _largest(names: list[str], gaps: dict[str, float], kinds: int) -> str:
    return f"{len(names)} of {kinds} parameter groups differ, by up to {100 * gaps[names[0]]:.3g}%: {listed(names, 3)}"


def _data(number: int, ours: Part, theirs: Part) -> Difference | None:
    """A field that only one run has, such as token types of zero, shows in the loss if it matters."""
    found = {}
    for name in (name for name in ours["data"] if name in theirs["data"]):
        one, other = ours["data"][name], theirs["data"][name]
        sketches = [_numbers(each.get("sketch", "0 0 0 0 0")) for each in (one, other)]
        if one["shapes"] != other["shapes"]:
            found[name] = f"{name} is {', '.join(one['shapes'])} against {', '.join(other['shapes'])}"
        elif "count" in one and "count" in other and one["count"] != other["count"]:
            found[name] = f"{name} counts {one['count']} against {other['count']}"
        elif one.get("digest") != other.get("digest") or _exceeds(_apart(*sketches), 1e-4 * sketches[0][0]):
            found[name] = f"{name} has other values"
    names = sorted(found, key=lambda name: name != "input_ids")
    others = f"; {listed(names[1:], 3)} differ{'s' * (len(names) == 2)} too" if names[1:] else ""
    return Difference("data", number, found[names[0]] + others, tuple(names)) if names else None


def _loss(number: int, ours: str | None, theirs: str | None, allowed: float) -> Difference | None:
    if ours is None or theirs is None or ours == theirs:
        return None
    one, other = float(ours), float(theirs)
    if math.isclose(one, other, rel_tol=allowed, abs_tol=allowed / 100):
        return None
    ratio = other / one if one and math.isfinite(one + other) else None
    return Difference(
        "loss", number, f"{one:.5g} against {other:.5g}" + (f" (x{ratio:.5g})" if ratio else ""), (), ratio
    )


def _tensors(
    stage: str, number: int, pairs: list[tuple[_Group, _Group]], ours: Part, theirs: Part, allowed: Precision
) -> Difference | None:
    def sketch(step: Part, kind: str, group: _Group) -> list[float]:
        return _numbers(step[kind][group.place] or "0 0 0 0 0 0")

    def typical(kind: str) -> float:
        """The size of one value."""
        return math.hypot(*(sketch(ours, kind, one)[0] for one, _ in pairs)) / math.sqrt(
            sum(one.sampled for one, _ in pairs) or 1
        )

    gaps, lengths, floor = {}, [0.0, 0.0], 0.01 * typical("gradient")
    for one, other in pairs:
        a, b, root = sketch(ours, stage, one), sketch(theirs, stage, other), math.sqrt(one.sampled or 1)
        lengths = [math.hypot(lengths[0], a[0]), math.hypot(lengths[1], b[0])]
        # A gradient that is zero but for rounding, as that of attention's key bias, is nothing to compare.
        if (
            max(sketch(ours, "gradient", one)[0], sketch(theirs, "gradient", other)[0])
            < allowed.tensors * 10 * floor * root
        ):
            continue
        size = max(a[0], b[0], floor * root if stage == "gradient" else 0)
        # In half precision a whole update can be less than the weights' last bit, and noise then tips only a few.
        rounding = min(allowed.bit / 2 * one.weights[0], size / 4 + 3 * ours.get("rate", 0))
        slack = allowed.tensors * size + (rounding if stage == "update" else 0)
        # Weight decay moves all values one way, so it stands out from rounding, which does not.
        decays = stage == "update" and abs(a[5] - b[5]) > slack * min(4 / root, 1)
        if _exceeds(_apart(a, b), slack) or decays:
            gaps[one.name] = _apart(a, b) / (size or 1)
    names = sorted(gaps, key=lambda name: -gaps[name])
    if not names:
        return None
    ratio = lengths[1] / lengths[0] if lengths[0] and math.isfinite(sum(lengths)) else None
    scale = f"its size is x{ratio:.3g}; " if ratio is not None and abs(ratio - 1) > 0.005 else ""
    rest = (
        _apart([value * (ratio or 0) for value in sketch(ours, stage, one)], sketch(theirs, stage, other))
        for one, other in pairs
    )
    scaled = bool(scale) and math.hypot(*rest) < allowed.tensors * lengths[1]
    return Difference(stage, number, scale + _largest(names, gaps, len(pairs)), tuple(names), ratio, scaled=scaled)
