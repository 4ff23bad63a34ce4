"""A callback can stop an epoch between two micro-batches. Trainer then begins a new window on the old gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from compatfix.core import guard, messages
from compatfix.core.fix import Fix, source
from compatfix.core.protocols import Tensor
from compatfix.core.versions import Span, loaded_in
from compatfix.training import runs
from compatfix.training.runs import engines
from compatfix.training.runs.batches import is_tensor

_ID = "cut-window"
_SPAN = Span("4.47.0")


def _start(run: runs.Run) -> None:
    trainer = run.trainer
    losses: list[Tensor] = []  # of the window so far
    owed: list[Tensor] = []  # what a cut window has added to Trainer's running loss
    # 4.46 would go on with the window in the next epoch, but `accumulation-window` makes it act as its successors.
    if _ID not in run.fix_ids and loaded_in("transformers", _SPAN):
        return

    def training_step(stock: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        loss = stock(*args, **kwargs)
        losses[:] = [] if trainer.accelerator.sync_gradients else [*losses, loss]
        return loss - owed.pop() if owed else loss

    def on_epoch_begin(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if losses and trainer.control.should_epoch_stop:
            drop()
        losses.clear()
        return stock(*args, **kwargs)

    def drop() -> None:
        engine = engines.of(trainer)
        if engine is None or not engine.whole_tensors:
            name = engine.name if engine else engines.unknown(trainer)
            guard.stand_aside(
                [_ID],
                f"an epoch was stopped inside an accumulation window, and {name} keeps the gradient of those "
                "micro-batches",
            )
        elif engine.gradients():  # otherwise the callback, or a later release, has cleared them
            trainer.model.zero_grad()
            owed.append(sum(loss.detach().nan_to_num(0, 0, 0) for loss in losses if is_tensor(loss)))
            was = (
                "An epoch was stopped inside an accumulation window, whose gradient and loss would have gone into "
                "the next step"
            )
            messages.acted(_ID, was, "they are now dropped")

    if trainer.args.gradient_accumulation_steps > 1:
        run.intercept(trainer, "training_step", training_step)
        run.intercept(trainer.callback_handler, "on_epoch_begin", on_epoch_begin)


HOOKS = runs.subscribe(_start, _ID)

FIX = Fix(
    id=_ID,
    severity="wrong-scale",
    summary="When a callback stops an epoch inside an accumulation window, that gradient leaks into the next step.",
    symptom="No message is printed. One step's gradient and logged loss are too large.",
    remedy="The gradient and loss of the unfinished accumulation window are discarded.",
    upstream=source("transformers", "4.47.0", "trainer.py"),
    affects=({"transformers": _SPAN},),
    bites_if=[["accumulation", "epoch-stopped"]],
    hooks=HOOKS,
    changes_numbers=True,
    only_if="a callback sets should_epoch_stop in on_substep_end",
)
