"""What differs between two runs and can reach the stage in which they part, likeliest first."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from compatfix.comparing import reach
from compatfix.comparing.comparing import KINDS, STAGES, Difference, Part
from compatfix.core import catalogue
from compatfix.core.fix import CHOICE

SEEN, DIRECT, POSSIBLE, REMOTE = range(4)  # how likely a cause is
_RESTORING = {
    "arguments": "{}={!r}",
    "config": "from_pretrained(..., {}={!r})",  # the layers read the config when they are made
    "adapter": "{}={!r}",
    "tokenizer": "tokenizer.{} = {!r}",
}
_SHOWS_LATER = (("loss", "gradient"), ("outputs", "generation"))
_PRECISION = ("dtype", "mixed_precision", "bf16", "fp16", "tf32")
_OF_THE_RUN = {"dtype": "model.to(torch.{})", "seed": "transformers.set_seed({}), before the model is made"}
_SET_BY_ARGUMENTS = {"lr": "learning_rate", "betas": "adam_beta", "eps": "adam_epsilon", "class": "optim"}


class Cause(NamedTuple):
    """`kind` is setting, changed default, known bug, change of the data, randomness or version."""

    kind: str
    name: str
    a: Any
    b: Any
    text: str
    restore: str = ""  # the line that gives B what A has
    rank: int = POSSIBLE


def of(part: Part, other: Part, found: Difference | None) -> list[Cause]:
    """For runs that are the same so far: the settings that may part them later."""
    if found is None:
        later = (cause for cause, stage in _settings(part, other) if stage == "update" or cause.name in _PRECISION)
        return [cause for cause in later if cause.kind == "setting"]
    causes = list(faults(part, other, found))
    for cause, stage in _settings(part, other):
        if stage == found.stage or (stage and _carries_over(cause.name, stage, found)):
            causes.append(cause._replace(rank=DIRECT if stage == found.stage else POSSIBLE))
        elif not stage and found.stage != "update":
            causes.append(cause._replace(rank=POSSIBLE if cause.kind == "setting" else REMOTE))
    explained = any(cause.rank < POSSIBLE for cause in causes)
    causes = [*_tokens(part, other, found, explained), *causes, *_dropout(part, other, found, explained)]
    causes += () if explained else _by_shape(part, other, found)
    known = [cause for cause in causes if cause.kind == "known fault"]
    if any(cause.rank == SEEN for cause in known):  # then one that only could have acted explains nothing
        causes = [cause for cause in causes if cause not in known or cause.rank == SEEN]
    if not any(cause.rank < POSSIBLE for cause in causes):
        causes += _fields(part, other, found)
        causes += versions_of(part, other, _used(part, other))
    return sorted(causes, key=lambda cause: (cause.rank, cause.kind != "setting"))


def unseen(part: Part, other: Part) -> list[Cause]:
    """For runs whose values are not known: the settings that differ and can matter, and bugs that only one has."""
    known = (cause for stage in STAGES for cause in faults(part, other, Difference(stage, 1, "")))
    seen = {cause.name: cause for cause in known if cause.rank == SEEN}
    settings = [cause for cause, stage in _settings(part, other) if stage or cause.kind == "setting"]
    return [*seen.values(), *settings]


def _carries_over(name: str, stage: str, found: Difference) -> bool:
    """Whether a setting that left its own stage as it was can still show in this one."""
    if "seed" in name:
        return found.stage == "data"
    if name in _PRECISION:
        return found.stage != "data"
    arithmetic = stage == "loss" and found.stage == "gradient"
    return (
        arithmetic
        or (stage == "update" and found.step > 1 and found.stage != "data")
        or (found.stage == "loss" and any(part in name for part in ("_token_id", "accumulation", "tie_word")))
    )


def _settings(part: Part, other: Part) -> Iterator[tuple[Cause, str]]:
    ours, theirs = part["settings"], other["settings"]
    told: list[str] = []
    for kind in KINDS:
        for name in (name for name in ours[kind] if name in theirs[kind] and ours[kind][name] != theirs[kind][name]):
            a, b, stage = ours[kind][name], theirs[kind][name], reach.of_setting(kind, name)
            follows = kind in ("run", "optimizer") and any(_SET_BY_ARGUMENTS.get(name, name) in each for each in told)
            if stage is None or follows or not (a or b or name == "seed"):  # releases spell "off" in several ways
                continue
            if name in ("max_length", "max_seq_length") and _all_rows_are_shorter((a, b), part, other):
                continue
            told += [name] * (kind == "arguments")
            by_default = kind == "arguments" and name not in {*ours["defaults"], *theirs["defaults"]}
            label = name if kind in ("arguments", "run") else f"{kind}.{name}"
            line = _RESTORING.get(kind, "").format(name.lstrip("_"), a) if name not in ("class", "length") else ""
            line = _OF_THE_RUN[name].format(a) if kind == "run" and name in _OF_THE_RUN and a is not None else line
            text = f"{'the default of ' * by_default}{label} is {a!r} in A and {b!r} in B"
            yield (
                Cause("changed default" if by_default else "setting", label, a, b, text, line * ("." not in name)),
                stage,
            )


def _all_rows_are_shorter(limits: tuple[Any, Any], *parts: Part) -> bool:
    fields = (field for part in parts for step in part["trace"]["steps"] for field in step["data"].values())
    widths = (shape.rpartition("x")[2] for field in fields for shape in field["shapes"])
    longest = max((int(width) for width in widths if width.isdecimal() and len(width) < 12), default=math.inf)
    packs = any(part["settings"]["arguments"].get("packing") for part in parts)
    return not packs and all(limit is None or (isinstance(limit, int) and limit > longest) for limit in limits)


def _tokens(one: Part, other: Part, found: Difference, explained: bool) -> Iterator[Cause]:
    """Special tokens that one run's rows have and the other's lack. They were added if no other tokens came too."""
    if found.stage != "data":
        return
    steps = [part["trace"]["steps"][found.step - 1] for part in (one, other)]
    field = "attention_mask" if all("attention_mask" in step["data"] for step in steps) else "input_ids"
    totals = [step["data"].get(field, {}).get("count", 0) for step in steps]
    special = sum(abs(steps[0].get(token, 0) - steps[1].get(token, 0)) for token in ("eos", "bos"))
    for token, verb in (("eos", "appended"), ("bos", "prepended")):
        a, b = (step.get(token) for step in steps)
        if a is None or b is None or a == b:
            continue
        side, counts = "B" if b > a else "A", f"the step holds {a} such tokens in A and {b} in B"
        if abs(totals[0] - totals[1]) <= special and (not min(a, b) or max(a, b) == 2 * min(a, b)):
            yield Cause("change of the data", token, a, b, f"{token} is {verb} in {side}: {counts}", rank=SEEN)
        elif not min(a, b) and not explained:
            yield Cause("change of the data", token, a, b, f"only {side} has {token}: {counts}")


def _used(*parts: Part) -> list[str]:
    """The packages that ran the loop or the model. transformers imports some only because they are installed."""
    idle = {"peft"} if not any(part["settings"]["adapter"] for part in parts) else set()
    idle |= {"accelerate"} if all(part.get("loop") == "torch" for part in parts) else set()
    return [name for part in parts for name in part.get("imported") or part["packages"] if name not in idle]


def faults(one: Part, other: Part, found: Difference, stages: Mapping[str, str] = reach.FAULTS) -> Iterator[Cause]:
    """The known bugs, of those with these `stages`, that only one run has."""
    used = ("transformers", "torch") if found.place else _used(one, other)
    for fix in (catalogue.load(fix_id) for fix_id in stages):
        stage, sides = stages[fix.id], (one, other)
        if (stage != found.stage and (stage, found.stage) not in _SHOWS_LATER) or not set(fix.packages) & {*used}:
            continue
        has = [bool(fix.affected(part["packages"])) and fix.id not in part["applied"] for part in sides]
        mended = [fix.id in part["mended"] for part in sides]
        if fix.id == "gradient-accumulation" and any(has) and _is_a_power_of_the_steps(found.ratio, one, other):
            rank = SEEN  # every release has it, but each in its own way
        elif any(has) and any(mended):
            rank = SEEN
        elif has[0] != has[1] and not any(
            fix.affected(part["packages"]) for part, has_it in zip(sides, has) if not has_it
        ):
            rank = POSSIBLE
        else:
            continue
        a, b = ("unpatched" if has_it else "fixed" if acted else "absent" for has_it, acted in zip(has, mended))
        condition = f" Only if {fix.only_if}." if fix.only_if and rank != SEEN else ""
        line = "compatfix.apply()" if has[1] else f'compatfix.apply(exclude=["{fix.id}"])' if mended[1] else ""
        where = f"{a} in both runs, and differs between their releases" if a == b else f"{a} in A and {b} in B"
        text = f"{fix.id} is {where}. {fix.summary}{condition}"
        kind = "changed default" if fix.kind == CHOICE else "known fault"
        yield Cause(kind, fix.id, a, b, text.removesuffix("."), "" if fix.kind == CHOICE else line, rank)


def _is_a_power_of_the_steps(ratio: float | None, *parts: Part) -> bool:
    steps, ranks = (
        max(part["settings"]["run"][name] for part in parts) for name in ("gradient_accumulation_steps", "ranks")
    )
    factors = {steps, steps**2, ranks, steps * ranks} - {1}
    return (
        ratio is not None
        and ratio > 0
        and any(math.isclose(max(ratio, 1 / ratio), factor, rel_tol=0.02) for factor in factors)
    )


def _dropout(one: Part, other: Part, found: Difference, explained: bool) -> Iterator[Cause]:
    """Where the forward passes drew random numbers. Half precision allows the loss so much that it may show later."""
    if found.stage not in ("loss", "gradient") or found.scaled:
        return
    a, b = (part["trace"]["steps"][found.step - 1].get("random") for part in (one, other))
    if a is None or b is None or (a == b and one["packages"] == other["packages"]):
        return
    if a == b and found.stage == "gradient" and explained:
        return
    alone = a != b and not explained
    text = (
        "dropout or other random numbers differ"
        if a != b
        else ("the releases may sample dropout masks in different ways")
    )
    text += ", and no other cause was found" if alone else ""
    advice = "set the dropout to 0 in both, to compare the rest"
    yield Cause("randomness", "dropout", a, b, text, advice, DIRECT if alone else POSSIBLE)


def _by_shape(one: Part, other: Part, found: Difference) -> Iterator[Cause]:
    """What a script does that no setting holds, by the mark that it leaves."""
    same_releases = one["packages"] == other["packages"]
    if found.redrawn:
        text = "these tensors look randomly initialized, from another seed or from none"
        advice = "call transformers.set_seed with the same number in both, before the model is made"
        yield Cause("randomness", "seed", None, None, text + ", or in another order" * (not same_releases), advice)
    if found.names == ("rate",):
        a, b = (part["trace"]["steps"][found.step - 1].get("rate", 0) for part in (one, other))
        yield Cause("setting", "schedule", a, b, f"the scheduler, or its warm-up, gives {a:.4g} in A and {b:.4g} in B")
    if found.stage == "gradient" and found.scaled and not one["settings"]["arguments"]:
        text = f"every gradient is x{found.ratio:.3g} in B for the same loss, as another clip_grad_norm_ makes it"
        yield Cause("setting", "clipping", 1, found.ratio, text)


def _fields(one: Part, other: Part, found: Difference) -> Iterator[Cause]:
    a, b = (part["trace"]["steps"][found.step - 1]["data"].keys() for part in (one, other))
    for name in sorted(a ^ b) if STAGES.index(found.stage) > STAGES.index("data") else ():
        yield Cause(
            "change of the data", name, name in a, name in b, f"only {'A' if name in a else 'B'} gives the model {name}"
        )


def versions_of(part: Part, other: Part, used: Collection[str]) -> Iterator[Cause]:
    """Those of the `used` packages that differ."""
    for name, a in part["packages"].items():
        if (b := other["packages"].get(name, a)) != a and name in used:
            yield Cause("version", name, a, b, f"{name} is {a} in A and {b} in B", f"{name}=={a}", POSSIBLE)
