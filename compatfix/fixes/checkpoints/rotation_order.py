"""`save_total_limit` keeps the highest steps, or from 4.52 the latest folders if their times differ by a second.
Neither says which are this run's, or whole. Upstream still deletes, from a list that is changed here: this run's
latest checkpoints are spared, and saves that are proved cut go first. Nothing else that it would keep is deleted.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from compatfix.core import functions, messages
from compatfix.core.fix import Fix
from compatfix.core.patching import intercept
from compatfix.core.versions import Span
from compatfix.training import checkpoints, runs
from compatfix.training.resuming import checkpoint

_ID = "rotation-order"


class _Steps(NamedTuple):
    """Of the checkpoints that were there before a run, and of those that it has saved."""

    earlier: set[int | None]
    written: list[int]


def _start(run: runs.Run) -> None:
    earlier = checkpoint.newest_first(run.trainer.args.output_dir) if run.trainer.args.save_total_limit else []
    run.keep(rotation=_Steps(set(map(checkpoint.step_of, earlier)), []))


def _deletion_order(found: list[str], steps: _Steps, limit: int, best: str | None) -> list[str]:
    """Upstream keeps the last `limit`."""
    numbered = {one: step for one in found if (step := checkpoint.step_of(one)) is not None}
    kept = (*steps.written, checkpoint.step_of(best or ""))  # the best one's weights count, whatever else it lacks
    cut = [one for one, step in numbered.items() if step not in kept and _is_cut(one)]
    own = sorted(step for step in numbered.values() if step in steps.written or step not in steps.earlier)
    order = [*cut, *(one for one in found if one not in cut)]
    spared = [one for one in order[len(cut) : -limit] if numbered.get(one) in (*own[-limit:], steps.written[-1])]
    if spared:
        was = "save_total_limit would have deleted this run's checkpoints, and kept another run's"
        messages.acted(_ID, was, "both are kept now. Delete the other run's if you do not need them")
    return [one for one in order if one not in spared]


def _is_cut(path: str) -> bool:
    found = checkpoint.judge(path)
    return found.verdict == checkpoint.CUT and not found.may_be_finished


def _protect(save: checkpoints.CheckpointSave) -> None:
    trainer, utils, thread = save.instance, sys.modules["transformers.trainer_utils"], threading.get_ident()
    owner, name = (
        (utils, "sort_checkpoints") if hasattr(utils, "sort_checkpoints") else (trainer, "_sorted_checkpoints")
    )
    limit, steps = trainer.args.save_total_limit or 0, runs.state_of(trainer).rotation
    if limit <= 0 or steps is None or not functions.is_upstream(getattr(owner, name)):
        return
    steps.written.append(trainer.state.global_step)

    def sort(stock: Callable[..., list[str]], /, *args: Any, **kwargs: Any) -> list[str]:
        found = stock(*args, **kwargs)
        if len(found) > limit and threading.get_ident() == thread:
            return _deletion_order(found, steps, limit, trainer.state.best_model_checkpoint)
        return found

    save.enter(intercept(owner, name, sort, _ID))


FIX = Fix(
    id=_ID,
    severity="lost-work",
    summary="save_total_limit deletes the new run's checkpoints, and keeps an older run's or a half-written one.",
    symptom="No message is printed. Each checkpoint is gone as soon as it is written. From 4.52 only where the "
    "folders' modification times are out of order, as after a copy, on a mounted bucket or with another node's clock.",
    remedy="This run's latest checkpoints are kept, beside the other run's. An interrupted save is deleted first.",
    upstream="https://github.com/huggingface/transformers/pull/37260",
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["rotated-among-others"]],
    hooks=(
        *runs.subscribe(_start),
        *checkpoints.BEFORE.add(_protect, checkpoints.HOOK),
    ),
    only_if="the output folder holds checkpoints of later steps",
)
