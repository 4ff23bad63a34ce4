"""What is inside a data loader that accelerate has prepared, and who holds on to it."""

from __future__ import annotations

from typing import Any

from compatfix.core.protocols import Trainer


def samplers(loader: Any) -> list[Any]:
    """Its batch samplers and samplers, accelerate's wrappers included, outermost first."""
    found: list[Any] = []
    waiting = [getattr(loader, "dataloader", loader)]  # XLA wraps it
    while waiting:
        holder = waiting.pop(0)
        for inner in (getattr(holder, name, None) for name in ("batch_sampler", "sampler")):
            if inner is not None and not any(inner is one for one in found):
                found.append(inner)
                waiting.append(inner)
    return found


def release(trainer: Trainer, loader: Any) -> None:
    """Take it off the accelerator's list, so that its persistent workers end with its last user."""
    held = trainer.accelerator._dataloaders
    held[:] = [one for one in held if one is not loader]
