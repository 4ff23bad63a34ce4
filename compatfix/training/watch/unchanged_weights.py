"""A step changes the weights that have a gradient.

Rounding in half precision is reported when more than half of the weights do not move, and only for the optimizers of
torch, transformers and bitsandbytes: others may carry the rounding error over. A learning rate that stays at zero is
taken for a warm-up.
"""

from __future__ import annotations

import torch

from compatfix.core import models
from compatfix.core.protocols import Tensor
from compatfix.core.state import process
from compatfix.training.watch.sample import StepSample, Values, listed
from compatfix.training.watch.seen import Breach, Seen, need

# Other optimizers may keep finer copies or carry the rounding error over, and then a rare change is right.
_PLAIN = ("torch.optim.", "transformers.optimization.", "bitsandbytes.optim.")
_ENOUGH = 64  # values with a gradient


def breach(seen: Seen) -> Breach | None:
    """The warning, if every step shows it."""
    steps = seen.with_gradients()
    need(steps[-1].optimizer.startswith(_PLAIN), "this optimizer is not known, and may keep higher-precision copies")
    sampled = [values for step in steps for values in step.values.values()]
    can_tell = any(one.after is not None or one.before.element_size() < 4 for one in sampled)
    need(can_tell, "it needs a real optimizer step, or weights in half precision")
    is_unnamed = any(vars(part).get(models.WITHOUT_DTYPE) for part in seen.loop.model.modules())
    is_stochastic = is_unnamed and "half-precision-default" in process.applied  # then a rare change is right
    found = [_in_step(step, is_stochastic) for step in steps]
    return found[-1] if all(found) else None


def _in_step(step: StepSample, is_stochastic: bool) -> Breach | None:
    held = {name: values for name, values in step.values.items() if name not in step.unheld and values.gradient.any()}
    halves = {name: values for name, values in held.items() if values.before.element_size() < 4}
    if halves and not is_stochastic and (warning := _rounded_away(step, halves)):
        return warning
    due = {name: values for name, values in held.items() if values.after is not None and _must_move(step, values)}
    if due and all(torch.equal(one.before, one.after) for one in due.values()):
        return Breach(
            f"the weights do not change in an optimizer step, although they have a gradient: {listed(due)}",
            "Nothing is learned",
            "The step is skipped, or the gradient is cleared before it. Take `zero_grad()` out of your own code",
        )
    return None


def _is_adaptive(step: StepSample) -> bool:
    """Whether an update is about as large as the rate, whatever the gradient."""
    return any(name in step.optimizer.lower() for name in ("adam", "lion", "rmsprop"))


def _must_move(step: StepSample, values: Values) -> bool:
    """By a wide margin, since clipping shrinks the gradient after it was sampled."""
    gradient = values.gradient.float().abs()
    update = (
        step.rate * (gradient > 1e-6) if _is_adaptive(step) else step.rate * gradient / gradient.norm().clamp(min=1)
    )
    return step.rate > 0 and bool((update > 100 * torch.finfo(values.before.dtype).eps * values.before.abs()).any())


def _moves(step: StepSample, values: Values) -> Tensor | None:
    """For each value with a gradient, whether it changes at the full rate. In a warm-up that is worked out."""
    if values.after is not None and step.rate >= step.peak_rate / 2:
        moved = values.after != values.before
    elif _is_adaptive(step):
        moved = (values.before.float() - step.peak_rate * values.gradient.sign()).to(
            values.before.dtype
        ) != values.before
    else:
        return None
    return moved[values.gradient != 0]


def _rounded_away(step: StepSample, halves: dict[str, Values]) -> Breach | None:
    moves = {name: moved for name, values in halves.items() if (moved := _moves(step, values)) is not None}
    if not step.peak_rate or sum(map(len, moves.values())) < _ENOUGH:
        return None
    # Each tensor counts by its size, or a model's norms would outweigh its matrices.
    sizes = {name: halves[name].size * len(moved) / len(halves[name].before) for name, moved in moves.items()}
    still = {name: 1 - float(moved.float().mean()) for name, moved in moves.items()}
    share = sum(still[name] * size for name, size in sizes.items()) / sum(sizes.values())
    if share <= 0.5:
        return None
    dtype = str(next(iter(halves.values())).before.dtype).removeprefix("torch.")
    return Breach(
        f"{share:.0%} of the {dtype} weights do not change in a step at the learning rate {step.peak_rate:.3g}",
        "Their updates are rounded away, so the model learns much less",
        "Call `model.float()` before training, and pass `bf16=True` for the speed",
    )
