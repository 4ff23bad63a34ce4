"""`save_total_limit` keeps the highest steps, or from 4.52 the latest folders if their times differ by a second.
Neither says which are this run's, or whole. Upstream still deletes, and as many; only the order is changed here.
"""

from __future__ import annotations

import os
import sys
import threading
from typing import Any

from compatfix import runs
from compatfix.core.record import Fix
from compatfix.core.versions import Span
from compatfix.fixes.checkpoints import damage
from compatfix.fixes.guard import deciding
from compatfix.runtime import functions, messages
from compatfix.runtime.patching import intercept

_ID = "rotation-order"


class _Rotation:
    """One run's checkpoints, among the others in its folder."""

    def __init__(self, run: runs.Run) -> None:
        self.trainer, self.thread = run.trainer, threading.get_ident()
        self.written: set[int] = set()
        folder = self.trainer.args.output_dir
        self.earlier = set(map(damage.step_of, damage.newest_first(folder) if os.path.isdir(folder) else ()))

    def _worth(self, checkpoint: str) -> tuple[int, int]:
        """Damaged, there before this run (in upstream's order), from this run, or just written."""
        step = damage.step_of(checkpoint) or 0
        if step in self.written:
            return 3 if step == self.trainer.state.global_step else 2, step
        if damage.of(checkpoint) and not damage.is_model_alone(checkpoint):
            return 0, 0
        return (1, 0) if step in self.earlier else (2, step)

    def order(self, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The first are deleted first."""
        found, limit = stock(*args, **kwargs), self.trainer.args.save_total_limit
        with deciding(_ID):
            if len(found) > limit and threading.get_ident() == self.thread:
                return self._reordered(found, limit)
        return found

    def _reordered(self, found: list[str], limit: int) -> list[str]:
        """A folder that the user has renamed keeps its turn, and the best one its protection."""
        numbered = iter(sorted((one for one in found if damage.step_of(one) is not None), key=self._worth))
        order = [one if damage.step_of(one) is None else next(numbered) for one in found]
        best = os.path.normpath(self.trainer.state.best_model_checkpoint or "")
        if best in found[-2:] and best in order[:-1]:
            order.remove(best)
            order.insert(-1, best)
        if order[-1] == found[-1] and set(order[-limit:]) == set(found[-limit:]):
            return found
        if set(order[-limit:]) != set(found[-limit:]):
            messages.acted(_ID, "save_total_limit would have deleted this run's checkpoints first", "they are kept")
        return order


def _start(run: runs.Run) -> None:
    trainer, utils = run.trainer, sys.modules["transformers.trainer_utils"]
    owner, name = (
        (utils, "sort_checkpoints") if hasattr(utils, "sort_checkpoints") else (trainer, "_sorted_checkpoints")
    )
    if (trainer.args.save_total_limit or 0) <= 0 or not functions.is_upstream(getattr(owner, name)):
        return
    rotation = _Rotation(run)

    def save_checkpoint(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        rotation.written.add(trainer.state.global_step)
        with intercept(owner, name, rotation.order):
            return stock(*args, **kwargs)

    run.intercept(trainer, "_save_checkpoint", save_checkpoint)


FIX = Fix(
    id=_ID,
    severity="lost-work",
    summary="save_total_limit deletes the new run's checkpoints, and keeps an older run's or a half-written one.",
    symptom="No message is printed. Each checkpoint is gone as soon as it is written. From 4.52 only where the "
    "folders' times mislead, as after a copy, on a mounted bucket or with another node's clock.",
    remedy="Damaged checkpoints go first, then those from before this run, then this run's oldest.",
    upstream="https://github.com/huggingface/transformers/pull/37260",
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["rotated-among-others"]],
    hooks=runs.subscribe(_ID, _start),
    only_if="the output folder holds checkpoints of later steps",
)
