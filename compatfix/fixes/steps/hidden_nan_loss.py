"""`logging_nan_inf_filter` leaves a non-finite loss out of the log without a word.

The micro-batches' losses are kept on their device. They are read only where the run waits anyway and rarely: when a
log looks wrong, at a save, and at the end.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from compatfix.core import guard, messages
from compatfix.core.fix import Fix
from compatfix.core.protocols import Tensor
from compatfix.core.versions import Span
from compatfix.training import runs

_ID = "hidden-nan-loss"
_KEPT = 64  # losses, before they are added up


def _start(run: runs.Run) -> None:
    import torch

    trainer, device = run.trainer, run.trainer.args.device
    if device.type == "xla":
        guard.stand_aside([_ID], "under XLA Trainer hides nothing", quietly=True)
    if device.type == "xla" or not trainer.args.logging_nan_inf_filter:
        return
    losses: list[Tensor] = []

    def total() -> Tensor:
        here = [(loss.sum() if loss.ndim else loss).to(device) for loss in losses]
        losses[:] = [torch.stack(here).sum(dtype=torch.float32)]
        return losses[0]

    def training_step(stock: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        loss = stock(*args, **kwargs)
        if isinstance(loss, torch.Tensor) and not loss.requires_grad:
            losses.append(loss)
        if len(losses) > _KEPT:
            total()
        return loss

    def look() -> None:
        if losses and not math.isfinite(total().tolist()):
            messages.helped(_ID)
            messages.alarm(
                "a training loss was NaN or infinite (hidden-nan-loss).\n  Trainer's log hides that: it shows the "
                "average of earlier losses, or 0.0.\n  Set logging_nan_inf_filter=False to see the real loss.",
                any_rank=True,
            )
        losses.clear()

    def on_log(stock: Callable[..., Any], /, arguments: Any, state: Any, control: Any, logs: Any, **kwargs: Any) -> Any:
        norm = logs.get("grad_norm")
        if logs.get("loss") == 0 or "train_loss" in logs or (isinstance(norm, float) and not math.isfinite(norm)):
            look()
        return stock(arguments, state, control, logs, **kwargs)

    def on_save(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        look()
        return stock(*args, **kwargs)

    run.intercept(trainer, "training_step", training_step)
    run.intercept(trainer.callback_handler, "on_log", on_log)
    run.intercept(trainer.callback_handler, "on_save", on_save)


FIX = Fix(
    id=_ID,
    severity="waste",
    summary="A NaN or infinite loss is logged as 0.0 or as the recent average, so a diverged run looks healthy.",
    symptom="The log shows 'loss': 0.0, often with 'grad_norm': nan, and training goes on.",
    remedy="One warning: at the first log that shows such a sign, at the next save, or at the end. The log itself is "
    "unchanged.",
    upstream="https://github.com/huggingface/trl/issues/6702",
    affects=({"transformers": Span("4.31.0")},),
    bites_if=[["non-finite-loss"]],
    hooks=runs.subscribe(_start),
    only_if="a loss is not finite",
)
