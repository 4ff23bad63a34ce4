"""Trainable layers get a gradient.

Many rightly get none: an expert or a tower that did not run, a pooler whose output nobody reads. What shows a cut is
that layers ran and got none, and the next layer that got one was given an input without a gradient. A layer that is
given the batch itself starts a branch of its own, which what ran before it, such as a teacher, does not feed.

Not reported: one or two such layers in the middle of a model, which look like an unused pooler; and a `no_grad` on
one of several branches under gradient checkpointing.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from compatfix.core.protocols import Module, Tensor
from compatfix.training.watch.sample import Call, StepSample, differ, listed
from compatfix.training.watch.seen import Breach, Seen, need

_MORE_THAN_A_POOLER = 3  # modules
_NEW_BRANCH = Call(())


@contextmanager
def tracing(model: Module, batch: object, calls: list[Call]) -> Iterator[None]:
    """Note the order in which the model's trainable modules first run. The hook is torch's, and not on the model."""
    waiting = {}
    # Reentrant checkpointing runs every layer under no_grad, also one whose output nobody reads.
    checkpoints = any(getattr(module, "gradient_checkpointing", None) is True for module in model.modules())
    for prefix, module in model.named_modules():
        own = [name for name, weight in module._parameters.items() if weight is not None and weight.requires_grad]
        if own:
            waiting[id(module)] = tuple(f"{prefix}.{name}".lstrip(".") for name in own)

    inputs = _floating(batch.values() if isinstance(batch, Mapping) else ())
    sizes = {one.numel() for one in inputs}

    def entering(module: Module, args: tuple[Any, ...]) -> None:
        floating = _floating(args)
        carries, no_grad = any(one.requires_grad for one in floating), not (checkpoints or torch.is_grad_enabled())
        if module._parameters and torch.is_grad_enabled() and not carries:
            itself = isinstance(module, torch.nn.Embedding) or any(one is given for one in floating for given in inputs)
            # After layers that ran under no_grad, an input of the batch's size is taken for another view of it.
            if itself or (calls and calls[-1].no_grad and any(one.numel() in sizes for one in floating)):
                calls.append(_NEW_BRANCH)
        if tensors := waiting.pop(id(module), None):
            if no_grad and not calls:
                sizes.update(one.numel() for one in floating)
            calls.append(Call(tensors, bool(floating) and not carries, carries, no_grad))

    with torch.nn.modules.module.register_module_forward_pre_hook(entering):
        yield


def _floating(values: Iterable[object]) -> list[Tensor]:
    return [one for one in values if isinstance(one, torch.Tensor) and one.is_floating_point()]


def breach(seen: Seen) -> Breach | None:
    """The warning, for layers that got no gradient in any step."""
    steps = seen.with_gradients()
    graded = set().union(*(step.with_gradient for step in steps))
    if not graded:
        return _none_at_all(steps)
    need(steps[0].calls, "the layers of a compiled or sharded model are not followed")
    return _behind_a_cut(steps[0].calls, graded) or _under_no_grad(steps[0].calls, graded)


def _none_at_all(steps: list[StepSample]) -> Breach | None:
    """Unless the weights move anyway, as with an optimizer that steps in the backward pass or needs no gradient."""
    names, optimizer = list(steps[0].idle), steps[0].optimizer
    if len(steps) < 2 or not names or not optimizer.startswith("torch.optim."):
        return None
    if any(differ(step.idle.get(name) for step in steps) for name in names):
        return None
    return Breach(
        f"the weights have no gradient when the optimizer steps, and do not change: {listed(names)}",
        "Nothing is learned",
        "Return the loss without `detach()`, `item()` or a new `torch.tensor`, and call `zero_grad()` after the step",
    )


def _under_no_grad(calls: list[Call], graded: set[str]) -> Breach | None:
    """A branch beside a residual connection."""
    within = (call for call in calls if call.carries and call.no_grad and graded.isdisjoint(call.tensors))
    names = [name for call in within for name in call.tensors]
    if not names:
        return None
    return Breach(
        f"{len(names)} trainable tensors run under `no_grad` and get no gradient: {listed(names)}",
        "They are not trained",
        "Otherwise remove the `no_grad` around them",
        "a teacher or target",
    )


def _behind_a_cut(calls: list[Call], graded: set[str]) -> Breach | None:
    starved: list[Call] = []
    anything_before = False
    for call in calls:
        if call is _NEW_BRANCH:
            starved = []
            continue
        if graded.isdisjoint(call.tensors):
            starved.append(call)
            continue
        starved = [one for one in starved if _may_feed(one, call)]
        if call.cut and len(starved) >= (_MORE_THAN_A_POOLER if anything_before else 1):
            names = [name for one in starved for name in one.tensors]
            return Breach(
                f"{len(names)} trainable tensors run and get no gradient: {listed(names)}",
                "They are not trained",
                "Otherwise remove the `detach()` or `no_grad` after them; under gradient checkpointing, call "
                "`model.enable_input_require_grads()`",
                "a frozen encoder, a teacher",
            )
        starved, anything_before = [], True
    return None


def _may_feed(earlier: Call, later: Call) -> bool:
    """Not a pooler, which runs whether or not it is read. Nor a module around the later one, which is still running."""
    path, inner = (call.tensors[0].split(".")[:-1] for call in (earlier, later))
    return "pooler" not in path and inner[: len(path)] != path
