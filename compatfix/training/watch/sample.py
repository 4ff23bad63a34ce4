"""What the watch keeps of one optimizer step: a few values of some tensors, on the host."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from compatfix.core import tensors
from compatfix.core.protocols import Tensor
from compatfix.training.runs.loop import innermost

_VALUES, _TENSORS = 256, 256  # so a step's sample stays under 1 MiB


class Call(NamedTuple):
    """A module with trainable tensors of its own ran. `cut` says that its floating inputs carried no gradient."""

    tensors: tuple[str, ...]
    cut: bool = False
    carries: bool = False  # an input carried one
    no_grad: bool = False  # it ran under no_grad, other than for gradient checkpointing


@dataclass
class Values:
    """The same positions of one tensor and its gradient. `after` is None where no real step was taken."""

    before: Tensor
    gradient: Tensor
    size: int  # of the whole tensor
    after: Tensor | None = None


@dataclass
class StepSample:
    """One optimizer step."""

    with_gradient: set[str] = field(default_factory=set)
    calls: list[Call] = field(default_factory=list)  # of one micro-batch, in order
    values: dict[str, Values] = field(default_factory=dict)
    idle: dict[str, Tensor] = field(default_factory=dict)  # some trainable tensors' values, if none has a gradient
    is_zero: bool = False  # there are gradients, and every value of them is 0
    unheld: list[str] = field(default_factory=list)  # have a gradient, and are not in the optimizer
    orphans: int = 0  # in the optimizer, and not in the model
    optimizer: str = ""  # the module and name of its class
    rate: float = 0  # the largest among the groups
    peak_rate: float = 0
    labelled: bool | None = None  # whether any label was scored; None without labels
    ends_data: bool = False
    # Where a loop tells of its backward passes: their number, and whether the first found the last step's gradient.
    passes: int = 0
    carried: bool = False


def _local(tensor: Tensor) -> Tensor:
    """This rank's shard of a distributed tensor."""
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()


def _positions(tensor: Tensor) -> Tensor:
    return tensors.spread(_local(tensor), _VALUES)


def on_host(tensor: Tensor) -> Tensor:
    """A copy of the sampled positions."""
    return _positions(tensor).to("cpu", copy=True)


def _readable(tensor: Tensor) -> bool:
    tensor = _local(tensor) if hasattr(tensor, "to_local") else tensor
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return plain and tensor.is_floating_point() and not tensor.is_meta and tensor.is_contiguous()


def has_gradient(weights: list[Tensor]) -> bool:
    """Whether some of these hold a gradient other than zero."""
    gradients = (weight.grad for weight in weights[:: len(weights) // 32 + 1])
    return any(_positions(gradient).any() for gradient in gradients if gradient is not None and _readable(gradient))


def before_step(sample: StepSample, weights: dict[str, Tensor], optimizer: Any, named: bool) -> None:
    """Fill in what is there once the last backward pass has run. The weights may be `named` as in the model."""
    optimizer = innermost(optimizer)
    graded = [name for name, weight in weights.items() if weight.requires_grad and weight.grad is not None]
    sample.with_gradient |= set(graded) if named else set()
    if not graded:
        trainable = [name for name, weight in weights.items() if weight.requires_grad and _readable(weight)]
        sample.idle = {name: on_host(weights[name]) for name in _spread(trainable, _TENSORS)}
    if groups := getattr(optimizer, "param_groups", None):
        held = {id(weight) for group in groups for weight in group["params"]}
        sample.unheld = [name for name in graded if id(weights[name]) not in held]
        sample.orphans = len(held - set(map(id, weights.values())))
        sample.optimizer = f"{type(optimizer).__module__}.{type(optimizer).__name__}"
        sample.rate = max(float(group.get("lr") or 0) for group in groups)
        sample.peak_rate = max(sample.rate, *(float(group.get("initial_lr") or 0) for group in groups))
    for name in (*_spread(graded, _TENSORS), *_spread(sample.unheld, _TENSORS // 4)):
        if name not in sample.values and _readable(weights[name]) and _readable(weights[name].grad):
            sample.values[name] = Values(on_host(weights[name]), on_host(weights[name].grad), weights[name].numel())
    # They are read whole only if the sample is all zeros. DeepSpeed fills its shards with zeros where no gradient is.
    if named and graded and not any(values.gradient.any() for values in sample.values.values()):
        gradients = [weights[name].grad for name in graded]
        sample.is_zero = all(
            _readable(gradient) and not hasattr(gradient, "to_local") and not gradient.any() for gradient in gradients
        )


def after_step(sample: StepSample, weights: dict[str, Tensor]) -> None:
    """Read the same positions again. A tensor that was replaced or resized meanwhile is dropped."""
    for name, values in list(sample.values.items()):
        values.after = on_host(weights[name]) if name in weights and _readable(weights[name]) else None
        if values.after is None or values.after.shape != values.before.shape:
            del sample.values[name]


def differ(readings: Iterable[Tensor | None]) -> bool:
    """Whether these samples of one tensor show a change."""
    taken = [reading for reading in readings if reading is not None]
    return any(not torch.equal(taken[0], one) for one in taken[1:])


def _spread(names: Sequence[str], most: int) -> Sequence[str]:
    return names if len(names) <= most else [names[place * len(names) // most] for place in range(most)]


listed = partial(tensors.listed, most=1)  # a warning has room for one name
