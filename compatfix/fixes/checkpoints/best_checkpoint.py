"""From 4.47 the best score is taken over all evaluations, also those that were not saved, and then no later checkpoint
can become the best. From 4.50 to 5.3, `save_strategy="best"` never notes its checkpoint at all.

Only `best_model_checkpoint` is set here. `best_metric`, which early stopping reads, stays upstream's.
"""

from __future__ import annotations

import math
import os
from typing import Any

from compatfix.core import functions, messages
from compatfix.core.fix import Fix, issue
from compatfix.core.protocols import Trainer
from compatfix.core.versions import Span
from compatfix.training import runs

_ID = "best-checkpoint"


class _Saved:
    """The best of one run's checkpoints."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.scores: dict[str, float] = {}
        self.stocks: str | None = None  # the checkpoint that Trainer alone would load; None for the last weights

    def determine(self, stock: Any, metrics: dict[str, float], trial: Any) -> Any:
        state = self.trainer.state
        before = state.best_model_checkpoint
        is_best = stock(metrics=metrics, trial=trial)
        folder = os.path.join(self.trainer._get_output_dir(trial=trial), f"checkpoint-{state.global_step}")
        saved = is_best if self.trainer.args.save_strategy == "best" else self.trainer.control.should_save
        if not self.scores:
            self.stocks = before
        if is_best and state.best_model_checkpoint != before:  # up to 4.49, saved or not
            self.stocks = folder if saved else None
        elif is_best and saved and getattr(state, "best_global_step", None) == state.global_step:
            self.stocks = folder
        state.best_model_checkpoint = self._best(before, folder, is_best, metrics) if saved else before
        return is_best

    def load(self, stock: Any) -> Any:
        state = self.trainer.state
        last = f"checkpoint-{state.global_step}"
        if self.scores and os.path.basename(state.best_model_checkpoint) != os.path.basename(self.stocks or last):
            messages.acted(_ID, "load_best_model_at_end would not have loaded the best saved checkpoint", "now it is")
        return stock()

    def _best(self, before: str | None, folder: str, is_best: bool, metrics: dict[str, float]) -> str | None:
        args = self.trainer.args
        name = args.metric_for_best_model
        name = name if name.startswith("eval_") else f"eval_{name}"
        score = self.scores[folder] = float(metrics[name])
        sign = 1 if args.greater_is_better else -1
        to_beat = -math.inf if before is None else sign * self._score(before, name)
        return folder if is_best or sign * score > to_beat else before  # nothing beats NaN, and NaN beats nothing

    def _score(self, folder: str, name: str) -> float:
        """That of a checkpoint from before a resume is in the log. NaN if it is not."""
        log = self.trainer.state.log_history
        logged = (entry[name] for entry in log if name in entry and folder.endswith(f"-{entry.get('step')}"))
        return self.scores.get(folder, next(logged, math.nan))


def _start(run: runs.Run) -> None:
    trainer = run.trainer
    wanted = trainer.args.load_best_model_at_end and trainer.args.metric_for_best_model
    if wanted and functions.is_upstream(trainer._determine_best_metric):  # a subclass's own rule stays
        saved = _Saved(trainer)
        run.intercept(trainer, "_determine_best_metric", saved.determine)
        run.intercept(trainer, "_load_best_model", saved.load)


FIX = Fix(
    id=_ID,
    severity="lost-work",
    summary="load_best_model_at_end ends with other weights than those of the best checkpoint.",
    symptom='No message is printed, or "Could not locate the best model". The model has the last weights.',
    errors=["Could not locate the best model"],
    remedy="The best of the checkpoints that were saved is kept and loaded. No further checkpoint is written.",
    upstream=issue(44583),
    affects=({"transformers": Span("4.47.0")},),
    bites_if=[["best-model-loaded", "best-step-unsaved"]],
    hooks=runs.subscribe(_start),
    only_if='you evaluate more often than you save, or use save_strategy="best" from 4.50 to 5.3',
)
