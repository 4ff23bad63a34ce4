"""Trainable layers get a gradient.

Many rightly get none: an expert or a tower that did not run, a pooler whose output nobody reads. What shows a cut is
that layers ran and got none, and the next layer that got one was given an input without a gradient.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from compatfix.runtime.protocols import Module
from compatfix.watch.sample import Call, StepSample, differ, listed
from compatfix.watch.seen import Seen

_MORE_THAN_A_POOLER = 3  # modules


@contextmanager
def tracing(model: Module, calls: list[Call]) -> Iterator[None]:
    """Note the order in which the model's trainable modules first run. The hook is torch's, and not on the model."""
    waiting = {}
    # Reentrant checkpointing runs every layer under no_grad, also one whose output nobody reads.
    checkpoints = any(getattr(module, "gradient_checkpointing", None) is True for module in model.modules())
    for prefix, module in model.named_modules():
        own = [name for name, weight in module._parameters.items() if weight is not None and weight.requires_grad]
        if own:
            waiting[id(module)] = tuple(f"{prefix}.{name}".lstrip(".") for name in own)

    def entering(module: Module, args: tuple[Any, ...]) -> None:
        if tensors := waiting.pop(id(module), None):
            floating = [one for one in args if isinstance(one, torch.Tensor) and one.is_floating_point()]
            carries = any(one.requires_grad for one in floating)
            under_no_grad = carries and not checkpoints and not torch.is_grad_enabled()
            calls.append(Call(tensors, bool(floating) and not carries, under_no_grad))

    with torch.nn.modules.module.register_module_forward_pre_hook(entering):
        yield


def breach(seen: Seen) -> str | None:
    """The warning, for layers that got no gradient in any step."""
    if not (steps := seen.steps):
        return None
    graded = set().union(*(step.with_gradient for step in steps))
    if not graded:
        return _none_at_all(steps)
    return _behind_a_cut(steps[0].calls, graded) or _under_no_grad(steps[0].calls, graded)


def _none_at_all(steps: list[StepSample]) -> str | None:
    """Unless the weights move anyway, as with an optimizer that steps in the backward pass or needs no gradient."""
    names, optimizer = list(steps[0].idle), steps[0].optimizer
    if len(steps) < 2 or not names or not optimizer.startswith("torch.optim."):
        return None
    if any(differ(step.idle.get(name) for step in steps) for name in names):
        return None
    return (
        f"the trainable tensors have no gradient when the optimizer steps, and do not change: {listed(names)}. The "
        "loss is cut off from the model, or the gradient is cleared too early. Return the loss as it was computed, "
        "without `detach()`, `item()`, `argmax` or a new `torch.tensor`, and call `zero_grad()` only after the step."
    )


def _under_no_grad(calls: list[Call], graded: set[str]) -> str | None:
    """A branch beside a residual connection."""
    names = [name for call in calls if call.under_no_grad and graded.isdisjoint(call.tensors) for name in call.tensors]
    if not names:
        return None
    return (
        f"{len(names)} trainable tensors run under `no_grad` in the middle of the model, and get no gradient: "
        f"{listed(names)}. Remove the `no_grad` there. If it is meant, freeze them with `requires_grad_(False)`."
    )


def _behind_a_cut(calls: list[Call], graded: set[str]) -> str | None:
    starved: list[Call] = []
    anything_before = False
    for call in calls:
        if graded.isdisjoint(call.tensors):
            starved.append(call)
            continue
        starved = [one for one in starved if _may_feed(one, call)]
        if call.cut and len(starved) >= (_MORE_THAN_A_POOLER if anything_before else 1):
            names = [name for one in starved for name in one.tensors]
            return (
                f"{len(names)} trainable tensors take part in the forward pass and get no gradient: {listed(names)}. "
                f"The graph is cut before {call.tensors[0]}. Remove the `detach()` or `no_grad` there; with gradient "
                "checkpointing behind frozen inputs, call `model.enable_input_require_grads()`. If it is meant, "
                "freeze them with `requires_grad_(False)`."
            )
        starved, anything_before = [], True
    return None


def _may_feed(earlier: Call, later: Call) -> bool:
    """Not a pooler, which runs whether or not it is read. Nor a module around the later one, which is still running."""
    path, inner = (call.tensors[0].split(".")[:-1] for call in (earlier, later))
    return "pooler" not in path and inner[: len(path)] != path
