"""The optimizer holds the model's trainable tensors."""

from __future__ import annotations

import gc

import torch

from compatfix.training.watch.sample import differ, listed
from compatfix.training.watch.seen import Breach, Seen, need


def breach(seen: Seen) -> Breach | None:
    """Unless another optimizer holds those tensors, or something else moves them."""
    steps = seen.with_gradients()
    last = steps[-1]
    need(seen.loop.optimizer is not None, "Trainer makes the optimizer itself")
    names = [name for name in last.unheld if all(name in step.unheld for step in steps)]
    sampled = [[step.values[name] for step in steps if name in step.values] for name in names]
    if not any(sampled) or any(differ(end for one in each for end in (one.before, one.after)) for each in sampled):
        return None
    held, weights = _in_any_optimizer(), dict(seen.loop.model.named_parameters(remove_duplicate=False))
    if not (names := [name for name in names if id(weights.get(name)) not in held]):
        return None
    wrong = f"the optimizer lacks {len(names)} trainable tensors: {listed(names)}"
    if last.orphans:
        remedy = "A layer was replaced or resized after the optimizer was made. Make the optimizer last"
        return Breach(wrong, "They are not updated", remedy)
    remedy = "Make the optimizer from `model.parameters()`, or freeze them with `requires_grad_(False)`"
    return Breach(wrong, "They are not updated", remedy, "training only a part")


def _in_any_optimizer() -> set[int]:
    """A second optimizer may not have stepped yet, and nothing but the garbage collector knows of it."""
    gc.collect()  # one that is no longer used does not count
    optimizers = (one for one in gc.get_objects() if issubclass(type(one), torch.optim.Optimizer))
    groups = (group for optimizer in optimizers for group in vars(optimizer).get("param_groups", ()))
    return {id(weight) for group in groups for weight in group["params"]}
