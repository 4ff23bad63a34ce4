"""One evaluation batch. Nothing is decided for a whole evaluation: its collectives do not depend on the loss."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from compatfix import runs
from compatfix.runs import engines
from compatfix.runtime import messages
from compatfix.runtime.protocols import Tensor, Trainer
from compatfix.scaling import EVAL_RANKS, PARTS, SCALER, TOKEN_COUNT, counts, quirks
from compatfix.scaling.library_loss import COUNTED
from compatfix.scaling.observer import version_of
from compatfix.scaling.scaler import Scaler
from compatfix.scaling.window import Batch, Window, field, on_device_of


def prediction_step(stock: Callable[..., Any], trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps upstream's."""
    with runs.Run(trainer, PARTS) as run:
        try:
            _start(run)
        except Exception as error:
            runs.give_up([EVAL_RANKS], runs.describe(error), error)
        return stock(trainer, *args, **kwargs)


def _start(run: runs.Run) -> None:
    trainer, release = run.trainer, quirks.loaded()
    if not release.counts_in_evaluation and release.multiplier(trainer, None) == 1:
        return
    if engine := engines.for_fixes(trainer, run.fix_ids & {EVAL_RANKS, TOKEN_COUNT}):
        evaluation = Evaluation(run, engine)
        run.intercept(trainer, "compute_loss", evaluation.compute_loss)
        if release.counts_in_evaluation:
            run.intercept(trainer, "_get_num_items_in_batch", evaluation.count)
        run.keep(SCALER, evaluation)
        run.callback(vars(evaluation).clear)


class Evaluation(Scaler):
    """Corrects the count of a library's loss, and takes the ranks' factor off a loss that was not counted over them."""

    def count(self, method: Callable[..., Any], batches: list[Any], /, *args: Any, **kwargs: Any) -> Any:
        """Trainer's count. Where it has one it has just gathered, so every rank is here."""
        count = method(batches, *args, **kwargs)
        if count is None or not batches:
            return count
        try:
            self.window, self.count_is_stock = Window(batches, count), count is self.stock_count
            if self.setting.ranks > 1:
                self.window.gather(self.trainer.accelerator, counts.EVERY_KIND)
            if self.replaces_count and self.count_is_stock:
                counts.replace(self.setting, self.window)
            return self.window.count
        except Exception as error:
            self.fail(error)
            return count

    def compute_loss(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The trainer's loss, mended."""
        labels = field(args[1], "labels") if len(args) > 1 else None
        version = version_of(labels)
        result = self.observer.run(method, *args, **kwargs)
        if self.failed or not isinstance(result, tuple) or not isinstance(result[0], torch.Tensor):
            return result
        try:
            return (self._mended(result[0], labels if version_of(labels) == version else None), *result[1:])
        except Exception as error:
            self.fail(error)
            return result

    def _mended(self, loss: Tensor, labels: Tensor | None) -> Tensor:
        setting, window, sighting = self.setting, self.window, self.observer.sighting_of(loss)
        if sighting is None:
            return loss
        batch = window.batch if window else Batch(None)
        own_labels = (
            labels is not None and labels is batch.labels and bool(sighting.source and sighting.source.labels is labels)
        )
        found = self.read(loss, sighting, batch, own_labels)
        multiplier = setting.multiplier(sighting)
        undo = 1 / multiplier if EVAL_RANKS in setting.parts else 1
        if found is None or found.kind != COUNTED:
            if undo == 1 or not (found or setting.owners.declared is False or sighting.count is None):
                return loss
            messages.acted(EVAL_RANKS, f"The eval loss was {multiplier}× too large", "it is now the batch's mean")
            return loss * undo
        weight: Any = 1
        recounts = TOKEN_COUNT in setting.parts and self.count_is_stock and self.is_windows_count(sighting.count)
        if recounts and window and found.targets and window.has(found.targets):
            weight = on_device_of(loss, window.recount(found.targets, setting.ranks * loss.numel() / multiplier).value)
        if (found.added or setting.owners.adalora) and len(sighting.calls) == 1:
            return loss * undo + on_device_of(loss, sighting.calls[0].loss) * ((weight - undo) * multiplier)
        return loss * weight
