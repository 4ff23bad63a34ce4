"""An evaluation's losses. Each batch's loss is inspected and corrected, and the collectives do not depend on it.

On one device, a batch whose loss is a library's plain mean ends that: the rest of the call runs unpatched.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from compatfix.core import guard, messages, versions
from compatfix.core.protocols import Module, Tensor, Trainer
from compatfix.training import runs
from compatfix.training.runs import engines
from compatfix.training.runs.batches import field, on_device_of
from compatfix.training.scaling import EVAL_RANKS, PARTS, TOKEN_COUNT, library_loss, observer, quirks, weights
from compatfix.training.scaling.observer import Sighting
from compatfix.training.scaling.plan import COUNTED, MEAN
from compatfix.training.scaling.scaler import EVERY_KIND, Scaler


def evaluate(stock: Callable[..., Any], trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps `evaluate` and `predict`. The batches of one call share an Evaluation, as making one walks the model."""
    with runs.Run(trainer, PARTS) as run:
        run.keep(evaluation=cache(partial(_start, run)))
        return stock(trainer, *args, **kwargs)


def _start(run: runs.Run, model: Module) -> Evaluation | None:
    release = quirks.of(versions.loaded("transformers"))
    scales = release.counts_in_evaluation or release.multiplier(release.setting(run.trainer, None)) > 1
    engine = scales and engines.for_fixes(run.trainer, run.fix_ids & {EVAL_RANKS, TOKEN_COUNT}, model)
    return Evaluation(run, engine) if engine else None


def prediction_step(stock: Callable[..., Any], trainer: Trainer, /, model: Module, *args: Any, **kwargs: Any) -> Any:
    """Wraps upstream's."""
    with runs.Run(trainer, PARTS) as run:
        try:
            evaluation = (runs.state_of(trainer).evaluation or partial(_start, run))(model)
            if evaluation and not evaluation.idle:
                evaluation.window = None
                run.intercept(trainer, "compute_loss", evaluation.compute_loss)
                if evaluation.quirks.counts_in_evaluation:
                    run.intercept(trainer, "_get_num_items_in_batch", evaluation.count)
                run.keep(scaler=evaluation)
        except Exception as error:
            guard.turn_off([EVAL_RANKS], error)
        return stock(trainer, model, *args, **kwargs)


class Evaluation(Scaler):
    """Corrects the count of a library's loss, and takes the ranks' factor off a loss that was not counted over them."""

    idle = False  # a library's mean on one device has nothing to fix. Ranks go on, so that their collectives match

    def count(self, method: Callable[..., Any], batches: list[Any], /, *args: Any, **kwargs: Any) -> Any:
        """Trainer's count. Where it has one it has just gathered, so every rank is here."""
        count = method(batches, *args, **kwargs)
        try:
            if count is not None and batches:
                self.open_window(batches, count, EVERY_KIND)
        except Exception as error:
            self.fail(error)
        return self.window.count if self.window else count

    def compute_loss(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The trainer's loss, fixed."""
        labels = field(args[1], "labels") if len(args) > 1 else None
        version = observer.version_of(labels)
        result, seen = self.observer.run(method, *args, **kwargs)
        last = observer.find(seen, result[0]) if isinstance(result, tuple) and not self.failed else None
        if last is None or not isinstance(last.loss, torch.Tensor):
            return result
        try:
            mended = self._mended(last, labels if observer.version_of(labels) == version else None)
            return result if mended is last.loss or not self.is_as_expected(last) else (mended, *result[1:])
        except Exception as error:
            self.fail(error)
            return result

    def _mended(self, last: Sighting, labels: Tensor | None) -> Tensor:
        loss, window, made, multiplier = last.loss, self.window, last.source, self.multiplier(last)
        own_labels = made and window and labels is not None and labels is window.batch.labels is made.labels
        found = made and library_loss.read(loss, made, window.batch if own_labels else None)
        undo = 1 / multiplier if EVAL_RANKS in self.parts else 1
        if found is None or found.kind != COUNTED:
            alone = self.trainer.accelerator.num_processes == self.engine.replicas == multiplier == 1
            self.idle = bool(found and found.kind == MEAN and alone and not self.owners.users_code)
            is_mean = (
                found.why != library_loss.UNCLEAR if found else self.owners.declared is False or last.given is None
            )
            if undo == 1 or not is_mean:
                return loss
            messages.acted(EVAL_RANKS, f"The eval loss was {multiplier}× too large", "it is now the batch's mean")
            return loss * undo
        weight: Any = 1
        recounts = TOKEN_COUNT in self.parts and self.count_is_stock and self.is_windows_count(last.given)
        if recounts and window and found.targets and window.sizes(found.targets):
            replicas = loss.numel() if self.engine.replicas > 1 and last.calls else 1
            weight = on_device_of(loss, window.recount(found.targets).value) * (self.ranks * replicas / multiplier)
            self.changes.compare(TOKEN_COUNT, weight, 1)
        if (found.added or self.owners.adalora) and len(last.calls) == 1:
            return weights.apart(loss, last.calls[0].loss * multiplier, weight, undo)
        return weights.times(loss, weight)
