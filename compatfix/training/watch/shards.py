"""Which tensors this rank can read under each engine, without asking another rank for anything."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from compatfix.core.protocols import Tensor
from compatfix.training.runs.loop import Loop, innermost

_READABLE = ("one device", "DataParallel", "DDP", "FSDP", "DeepSpeed")


def weights(loop: Loop) -> dict[str, Tensor]:
    """By name, at the moment of a step. A tied tensor is there under each of its names."""
    if loop.engine not in _READABLE or loop.optimizers > 1:  # each of several optimizers steps at its own time
        return {}
    if loop.engine == "DeepSpeed":  # its optimizer steps on flat parts of the weights, in full precision
        parts = (one for group in innermost(loop.optimizer).param_groups for one in group["params"])
        return {f"ZeRO's part {place}": one for place, one in enumerate(parts)}
    return dict(loop.model.named_parameters(remove_duplicate=False))


def can_be_traced(loop: Loop) -> bool:
    """A hook would make torch.compile trace again. Under FSDP 1 a rank has no gradient for another's tensors."""
    flat = loop.engine == "FSDP" and not any(hasattr(weight, "to_local") for weight in loop.model.parameters())
    return loop.engine in _READABLE and loop.optimizers == 1 and not flat and not loop.compiled


@contextmanager
def noting_gradients(loop: Loop, graded: set[str]) -> Iterator[None]:
    """ZeRO takes each gradient away as soon as it is made, so there the names are noted on the way."""
    with ExitStack() as stack:
        if loop.engine == "DeepSpeed" and loop.name == "Trainer":  # elsewhere the backward pass runs outside
            for name, weight in loop.model.named_parameters(remove_duplicate=False):
                if weight.requires_grad:
                    stack.enter_context(weight.register_hook(lambda _, name=name: graded.add(name)))
        yield
