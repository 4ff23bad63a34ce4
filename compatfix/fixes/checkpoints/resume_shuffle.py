"""Length grouping, the plain random sampler and many collators draw from the global random state. Where they do,
rng_state.pth gets what `passes` has noted, and a resume in the middle of an epoch draws the same again.
"""

from __future__ import annotations

import sys
from contextlib import nullcontext
from typing import Any

from compatfix import runs
from compatfix.core.record import Fix
from compatfix.core.versions import Span
from compatfix.fixes.checkpoints import passes, random_state
from compatfix.fixes.guard import deciding
from compatfix.runs.trainer_loop import TrainerLoop
from compatfix.runtime.protocols import Trainer

_ID = "resume-shuffle"


def _saved_in(trainer: Trainer, checkpoint: str) -> passes.Saved:
    """Upstream finds and reads this rank's file. The state stays the checkpoint's only if a pass goes on from it."""
    before = random_state.capture()
    with random_state.loading() as found:
        sys.modules["transformers.trainer"].Trainer._load_rng_state(trainer, checkpoint)
    saved: passes.Saved = found[0] if found else {}
    if not saved.get("start"):
        random_state.restore(before)
    return saved


def _start(run: runs.Run) -> None:
    trainer, loop = run.trainer, TrainerLoop(run.trainer)
    checkpoint = None if trainer.args.ignore_data_skip else run.resumed_from
    reads_on = False  # whether batches will have drawn from the checkpoint's state before Trainer loads it

    def save(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        saved: passes.Saved = {}
        with deciding(_ID):
            saved = passes.describe(loop.loader)
        with (
            random_state.saving_beside("python", saved)
            if saved.get("start") or saved.get("generators")
            else nullcontext()
        ):
            return stock(*args, **kwargs)

    def on_epoch_begin(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal checkpoint, reads_on
        control = stock(*args, **kwargs)
        folder, checkpoint = checkpoint, None
        with deciding(_ID):
            if folder and (saved := _saved_in(trainer, folder)):
                passes.resume(loop.loader, saved, _ID)
                reads_on = bool(saved.get("ahead"))
        return control

    def load(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        with random_state.preserved() if reads_on else nullcontext():
            return stock(*args, **kwargs)

    run.intercept(trainer, "_save_rng_state", save)
    if checkpoint:
        run.intercept(trainer.callback_handler, "on_epoch_begin", on_epoch_begin)
        run.intercept(trainer, "_load_rng_state", load)


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="A resume in the middle of an epoch draws another order under length grouping, and other random masks.",
    symptom="No message is printed. In the resumed epoch some samples are seen twice and others never, or the "
    "collator's random choices are not those of an unbroken run.",
    remedy="rng_state.pth also keeps the states that the order and the next batch were drawn from. An unbroken run "
    "does not change.",
    upstream="https://github.com/huggingface/accelerate/issues/2823",
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["resumed-within-later-epoch", "global-shuffle"], ["resumed", "random-data"]],
    hooks=(*runs.subscribe(_ID, _start), passes.HOOK),
    changes_numbers=True,
    only_if="you group by length or turn use_seedable_sampler off, or the collator or dataset draws random numbers",
)
