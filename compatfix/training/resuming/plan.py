"""Decides how a run resumes. These functions are pure: they read no file and change no trainer."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from typing import NamedTuple

from compatfix.training.resuming import ADAPTERS, BATCH_SIZE, COMPILED, POSITION, SHUFFLE, STREAM, WEIGHTS
from compatfix.training.resuming.checkpoint import CUT, WHOLE, Checkpoint, Contents, Progress, step_of


class Schedule(NamedTuple):
    """When the run will save: first at step `first`, and at the multiples of `every` and step `last`. None: unknown."""

    saves: bool
    first: int | None
    every: int | None
    last: int | None

    def may_save_at(self, step: int) -> bool:
        """False only if it cannot."""
        return self.saves and (not self.every or not self.last or step % self.every == 0 or step == self.last)


class Choice(NamedTuple):
    """The folder to resume from, or None to start anew; and the newer ones that were passed over."""

    folder: str | None
    passed_over: tuple[Checkpoint, ...] = ()


class Setup(NamedTuple):
    """What a plan needs to know of the trainer. `fixes` are the applied ones."""

    fixes: frozenset[str]
    is_sharded: bool  # FSDP and DeepSpeed save under their own names, and have their own loaders
    is_compiled: bool  # by the user, and it saves through save_pretrained
    adapters: tuple[str, ...] | None  # their names; None if the model has none
    skips_data: bool
    batch_size: int | None  # None if Trainer is to find one
    keeps_batch_size: bool  # Trainer takes the checkpoint's, as it does before 5.2
    batches_a_step: int  # accumulation steps times ranks
    accumulation: int
    examples: int | None


class Position(NamedTuple):
    """Where training goes on, and the fix that worked it out."""

    epoch: int
    batch: int
    fix_id: str
    extra_steps: int = 0  # those taken so far, less those that this batch size would have taken


class Plan(NamedTuple):
    """How one checkpoint is loaded. Where a field is empty, Trainer does what it does unpatched."""

    folder: str
    progress: Progress | None = None
    uncompiles: bool = False  # the keys fit the model without torch.compile's wrappers
    converts_weights: bool = False
    adapters: tuple[tuple[str, str], ...] = ()  # each name, with its folder
    batch_size: int | None = None  # in place of the checkpoint's, where Trainer would take that
    position: Position | None = None
    replays_random_state: bool = False
    warning: str = ""

    def __str__(self) -> str:
        parts = {
            "the weights go into the model without torch.compile's wrappers": self.uncompiles,
            "the weights are converted to the model's own names": self.converts_weights,
            f"the adapters {', '.join(dict(self.adapters))} come from their own folders": self.adapters,
            f"the batch size is {self.batch_size}": self.batch_size,
            "training continues at batch {1} of epoch {0}".format(*self.position or (0, 0)): self.position,
            "the data's random state is restored": self.replays_random_state,
        }
        return "; ".join([f"from {self.folder}", *(words for words, holds in parts.items() if holds)])


def choose(newest_first: Iterable[Checkpoint], schedule: Schedule) -> Choice | None:
    """For a run that asked for the last checkpoint. None leaves the choice, and its error, to Trainer.

    A folder that is not proved to be a cut save is passed over only if the run cannot save over it.
    """
    passed: list[Checkpoint] = []
    for one in newest_first:
        if one.verdict == WHOLE:
            return Choice(one.path, tuple(passed))
        if one.verdict != CUT and schedule.may_save_at(one.step or 0):
            return None
        passed.append(one)
    was_first_save = len(passed) == 1 and passed[0].verdict == CUT and (passed[0].step or 0) <= (schedule.first or -1)
    return Choice(None, tuple(passed)) if was_first_save and not passed[0].may_be_finished else None


def agree(own: Choice | None, of_all_ranks: list[Choice | None]) -> Choice | None:
    """Nodes may have disks of their own, and a kill may have cut only one node's checkpoint. All take the oldest."""
    if own is None or None in of_all_ranks:
        return None
    oldest = min(filter(None, of_all_ranks), key=lambda one: step_of(one.folder or "") or 0)
    folder = oldest.folder and os.path.join(os.path.dirname(own.folder or ""), os.path.basename(oldest.folder))
    return oldest._replace(folder=folder)


def make(folder: str, contents: Contents, setup: Setup) -> Plan:
    """All that can be decided before the data loader exists."""
    own_loader, progress = not setup.is_sharded, contents.progress if setup.skips_data else None
    adapters = [pair for pair in contents.adapters.items() if pair[0] in (setup.adapters or ())]
    return Plan(
        folder,
        progress,
        uncompiles=COMPILED in setup.fixes and own_loader and setup.is_compiled and contents.has_plain_names,
        converts_weights=WEIGHTS in setup.fixes and own_loader and setup.adapters is None,
        adapters=tuple(sorted(adapters)) if ADAPTERS in setup.fixes and own_loader else (),
        batch_size=_batch_size(progress, setup)
        if progress and setup.keeps_batch_size and _has_new_batch_size(progress, setup)
        else None,
        replays_random_state=SHUFFLE in setup.fixes and setup.skips_data,
    )


def _has_new_batch_size(progress: Progress, setup: Setup) -> bool:
    return (
        BATCH_SIZE in setup.fixes
        and setup.batch_size is not None
        and progress.batch_size not in (None, setup.batch_size)
    )


def _batch_size(progress: Progress, setup: Setup) -> int | None:
    """The new one, if a step then keeps its number of examples. Otherwise the old one repeats the uninterrupted run."""
    if not progress.step or not setup.examples or not setup.batch_size or not progress.batch_size:
        return None
    fitting = progress.epoch * setup.examples / progress.step / setup.batches_a_step
    return setup.batch_size if abs(setup.batch_size - fitting) < abs(progress.batch_size - fitting) else None


def with_position(plan: Plan, setup: Setup, batches: int | None) -> Plan:
    """Add the epoch and batch, given the loader's length, which is None for a stream."""
    progress, size = plan.progress, setup.accumulation
    if progress is None:
        return plan
    if batches is None:
        return plan._replace(position=_in_stream(progress, size)) if STREAM in setup.fixes else plan
    if not setup.keeps_batch_size and _has_new_batch_size(progress, setup):
        return plan._replace(position=_with_new_batch_size(progress, size, batches))
    if POSITION not in setup.fixes or batches % size == 0 or batches < size:
        return plan
    if position := _in_uneven_epochs(progress, size, batches):
        return plan._replace(position=position)
    return plan._replace(
        warning=f"the checkpoint's step {progress.step} and epoch {progress.epoch:.3f} do not fit an epoch of "
        f"{batches} batches with {size} accumulation steps, so the resume may miss the batch where training stopped."
    )


def _in_stream(progress: Progress, size: int) -> Position | None:
    """A stream's `epoch` is the number of finished passes, plus the batches as a share of the whole run's."""
    passes = math.ceil(progress.epoch) - 1
    batch = (progress.epoch - passes) * progress.max_steps * size
    return Position(passes, round(batch), STREAM) if progress.is_stream and abs(batch - round(batch)) <= 1e-3 else None


def _with_new_batch_size(progress: Progress, size: int, batches: int) -> Position | None:
    epoch = int(progress.epoch)
    steps = int((progress.epoch - epoch) * batches + 1e-6) // size
    extra = progress.step - (epoch * math.ceil(batches / size) + steps)
    return Position(epoch, steps * size, BATCH_SIZE, extra) if extra else None


def _in_uneven_epochs(progress: Progress, size: int, batches: int) -> Position | None:
    """Accumulation either spans epochs or ends with them. The saved epoch says which, and that the data is the same."""
    epochs, steps = divmod(progress.step, batches // size + 1)
    finished = [round(progress.epoch) * batches] * (progress.step == progress.max_steps)  # perhaps on a short step
    for seen in (progress.step * size, epochs * batches + steps * size, *finished):
        if abs(seen - progress.epoch * batches) < 1e-3:
            return Position(*divmod(seen, batches), POSITION)
    return None
