"""The one hook on a training run. A fix subscribes to it, and changes that run's objects for as long as it lasts."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from compatfix.core.record import Hook
from compatfix.errors import RefusalError
from compatfix.runtime import messages
from compatfix.runtime.guard import describe, give_up
from compatfix.runtime.patching import Patcher, Wrapper, intercept
from compatfix.runtime.protocols import HasAccelerator, Trainer
from compatfix.runtime.state import process

T = TypeVar("T")
_FACTS = "facts"
_REBUILT = ("Trainer._inner_training_loop", "Trainer.training_step")


class Run(ExitStack):
    """One subscriber's part in one call of the training loop. What it enters is left when the loop ends."""

    def __init__(self, trainer: Trainer, fix_ids: Iterable[str], resumed_from: str | None = None) -> None:
        super().__init__()
        self.trainer, self.resumed_from = trainer, resumed_from
        self.fix_ids = frozenset(fix_id for fix_id in fix_ids if fix_id in process.applied)

    def intercept(self, instance: object, name: str, wrapper: Wrapper) -> None:
        """Pass calls to one object's method through `wrapper(method, ...)`, outside any subclass's override."""
        self.enter_context(intercept(instance, name, wrapper))

    def keep(self, name: str, value: object, owner: object = None) -> None:
        """Let patches on classes find `value` by the trainer, or by `owner`. An evaluation in a run keeps its own."""
        key = id(self.trainer if owner is None else owner), name
        outer = process.kept.get(key)
        self.callback(lambda: process.kept.pop(key) if outer is None else process.kept.update({key: outer}))
        process.kept[key] = value


def subscribe(fix_ids: str | tuple[str, ...], start: Callable[[Run], None]) -> tuple[Hook, ...]:
    """The hooks that have `start` called before each training loop. If it raises, these fixes turn off."""
    key = (fix_ids,) if isinstance(fix_ids, str) else fix_ids
    return _LOOP, Hook(_LOOP.module, lambda patcher, _: patcher.set(process.subscribers, key, start))


def kept_for(owner: object, name: str) -> Any:
    """What a subscriber keeps for this trainer or model; None unless its run is in progress."""
    return process.kept.get((id(owner), name))


def from_all_ranks(run: HasAccelerator, value: T) -> list[T]:
    """Each rank's value. Every rank must call this at the same point."""
    distributed = sys.modules["torch"].distributed
    if run.accelerator.num_processes == 1 or not distributed.is_available() or not distributed.is_initialized():
        return [value]
    if distributed.get_backend() == "xla":  # it has no collective for objects
        return [value]
    values: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


@contextmanager
def _own_facts(trainer: Trainer) -> Iterator[None]:
    """A run's facts begin with `train()`, which loads the checkpoint; or with the loop, if only that is called."""
    with Run(trainer, ()) as run:
        if kept_for(trainer, _FACTS) is None:
            run.keep(_FACTS, run.enter_context(process.within(process.begin())))
        yield


def _training_loop(stock: Callable[..., Any], trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
    checkpoint = args[2] if len(args) > 2 else kwargs.get("resume_from_checkpoint")
    failed: dict[tuple[str, ...], str] = {}
    with _own_facts(trainer):
        while True:
            with ExitStack() as started:
                errors = _start(trainer, started, [key for key in process.subscribers if key not in failed], checkpoint)
                reasons = from_all_ranks(trainer, {key: describe(error) for key, error in errors.items()})
                if not any(reasons):
                    return stock(trainer, *args, **kwargs)
            # Subscribers' wrappers nest, so all are taken off, and those that work on every rank start again.
            for key, reason in (pair for one in reasons for pair in one.items() if pair[0] not in failed):
                failed[key] = reason
                give_up(key, reason, errors.get(key))


def _start(
    trainer: Trainer, started: ExitStack[Any], keys: list[tuple[str, ...]], checkpoint: str | None
) -> dict[tuple[str, ...], Exception]:
    errors = {}
    for key in keys:
        run = started.enter_context(Run(trainer, key, checkpoint))
        try:
            process.subscribers[key](run)
        except RefusalError:  # which all ranks have agreed on
            raise
        except Exception as error:
            errors[key] = error
    return errors


def _train(stock: Callable[..., Any], trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
    lost = {fix_id: name for fix_id in process.applied for name in process.displaced(fix_id) if name in _REBUILT}
    with _own_facts(trainer):
        if lost:
            messages.say_once(
                f"other code replaced {' and '.join(sorted(set(lost.values())))}, as unsloth and axolotl do, so "
                f"these fixes are not applied and their bugs remain: {', '.join(lost)}."
            )
        return stock(trainer, *args, **kwargs)


def _install(patcher: Patcher, trainer_module: Any) -> None:
    patcher.wrap(trainer_module.Trainer, "_inner_training_loop", _training_loop, takes=("resume_from_checkpoint",))
    patcher.wrap(trainer_module.Trainer, "train", _train)


_LOOP = Hook("transformers.trainer", _install)
