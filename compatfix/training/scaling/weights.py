"""The arithmetic of a step: what the plan and the window make of one micro-batch's loss."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from compatfix.core.protocols import Tensor
from compatfix.training.runs.batches import is_tensor, on_device_of
from compatfix.training.scaling.plan import COUNTED, MEAN, Plan
from compatfix.training.scaling.window import BATCHES, ROWS, Batch, Weight


@dataclass
class Pass:
    """One loss on its way to `backward`."""

    count: Any  # that it was given
    labels: Tensor | None = None  # that upstream's step was given
    begun: bool = False
    computed: bool = False
    main: Tensor | None = None  # the counted part of a loss that a mean was added to
    replicas: int = 1  # whose losses Trainer takes the mean of
    logged: Tensor | None = None


def of(plan: Plan, window: Any, ranks: int, this: Pass) -> Weight:
    """What the loss is to be multiplied by."""
    if plan.kind == MEAN:
        part, factor = window.weight(plan.targets, ranks), plan.factor
    elif plan.kind != COUNTED:
        part, factor = Weight(1), plan.factor
    elif this.count is None or window.count is None:  # a window without labels, for which the model took a mean
        part, factor = window.weight(BATCHES, ranks), 1
    else:  # the replicas' parts of a sum are to be added, not averaged
        recounts = plan.targets is not None and window.sizes(plan.targets) is not None
        part, factor = window.recount(plan.targets), plan.factor * (this.replicas if recounts else 1)
    return part if factor == 1 else Weight(part.value * factor, part.empty)


def times(loss: Tensor, weight: Any) -> Tensor:
    """The very same loss for a weight of 1."""
    return loss if not is_tensor(weight) and weight == 1 else loss * on_device_of(loss, weight)


def apart(loss: Tensor, main: Tensor, weight: Any, added: Any) -> Tensor:
    """A loss whose `main` part gets the weight, and whose rest weighs `added`."""
    added = on_device_of(loss, added)
    return loss * added + on_device_of(loss, main) * (on_device_of(loss, weight) - added)


def over_replicas(losses: Tensor, plan: Plan, batch: Batch, ran: int, replicas: int) -> Tensor:
    """The means of the replicas that `ran`, such that the plain mean which Trainer takes is the micro-batch's."""
    if plan.kind != MEAN or plan.targets is None or plan.targets == BATCHES or ran == 1:
        return losses
    scored = torch.ones(batch.size(ROWS) or 0) if plan.targets == ROWS else batch.scored(plan.targets)
    parts = [] if scored is None or not len(scored) else scored.chunk(replicas)
    if len(parts) != ran:
        return losses
    sizes = torch.stack([part.sum() for part in parts]).to(losses.device).view_as(losses)
    return (losses * (sizes * len(sizes) / sizes.sum().clamp(min=1))).masked_fill(sizes == 0, 0)


def logged(weighted: Tensor, empty: Any) -> Tensor:
    """What the micro-batch adds to the logged loss. Without targets that is 0, and not 0/0."""
    loss = weighted.detach()
    return (
        loss.masked_fill(on_device_of(loss, empty), 0)
        if is_tensor(empty)
        else torch.zeros_like(loss)
        if empty
        else loss
    )
