"""The one hook on a training run. A fix subscribes to it, and changes that run's objects for as long as it lasts."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from compatfix.core import gate, guard, messages
from compatfix.core.calls import Call
from compatfix.core.fix import Hook
from compatfix.core.gate import Stages
from compatfix.core.guard import describe
from compatfix.core.patching import Patcher, Shadow, Wrapper, intercept
from compatfix.core.protocols import HasAccelerator, Trainer
from compatfix.core.state import Facts, process
from compatfix.errors import CompatfixError

T = TypeVar("T")
_REBUILT = ("Trainer._inner_training_loop", "Trainer.training_step")


class State:
    """What the fixes keep for one trainer while it trains or evaluates. Patches on classes find it with `state_of`."""

    facts: Facts | None = None
    scaler: Any = None
    evaluation: Any = None  # gives the scaler of an evaluation, for a model
    resume_plans: dict[str, Any] | None = None  # by folder
    saves: Any = None
    rotation: Any = None
    parameter_count: dict[str, Any] | None = None  # this one is found by the model


_states: dict[int, State] = {}  # by the id of the trainer
_NO_RUN = State()
_SUBSCRIBERS: Stages[Any] = Stages("start of a run")


def state_of(owner: object) -> State:
    """Empty unless its run is in progress."""
    return _states.get(id(owner), _NO_RUN)


class Run(ExitStack):
    """One subscriber's part in one call of the training loop. What it enters is left when the loop ends."""

    def __init__(self, trainer: Trainer, fix_ids: Iterable[str], resumed_from: str | None = None) -> None:
        super().__init__()
        self.trainer, self.resumed_from = trainer, resumed_from
        self.fix_ids = frozenset(fix_id for fix_id in fix_ids if fix_id in process.applied)

    def intercept(self, instance: object, name: str, wrapper: Wrapper) -> None:
        """Pass calls to one object's method through `wrapper(method, ...)`, outside any subclass's override."""
        self.enter_context(intercept(instance, name, wrapper, *self.fix_ids))

    def keep(self, owner: object = None, **values: object) -> None:
        """In the state of the trainer, or of `owner`, until this ends. An evaluation in a run keeps its own."""
        if (key := id(self.trainer if owner is None else owner)) not in _states:
            _states[key] = State()
            self.callback(_states.pop, key)
        for name, value in values.items():
            self.enter_context(Shadow(_states[key], name, value))


def subscribe(start: gate.Lazy, name: str = "") -> tuple[Hook, ...]:
    """The hooks that have `start(run)` called before each training loop. If it raises, its fixes turn off."""
    return _SUBSCRIBERS.add(start, HOOK, name=name)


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
        if state_of(trainer).facts is None:
            run.keep(facts=run.enter_context(process.within(process.begin())))
        yield


def _training_loop(stock: Callable[..., Any], trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
    checkpoint = Call(stock, (trainer, *args), kwargs)["resume_from_checkpoint"]
    with _own_facts(trainer):
        guard.remove_failed()  # what failed among ranks in an earlier run
        while True:
            with ExitStack() as started:
                errors = _start(trainer, started, checkpoint)
                failed = {fix_id: describe(error) for fix_id, error in errors.items()}
                ranks = from_all_ranks(trainer, (failed, {**process.failed, **failed}, set(process.off)))
                if not any(new or off != ranks[0][2] for new, _, off in ranks):
                    return stock(trainer, *args, **kwargs)
            # Subscribers' wrappers nest, so all are taken off, and those that work on every rank start again.
            reasons = {fix_id: reason for _, known, _ in ranks for fix_id, reason in known.items()}
            for reason in dict.fromkeys(reasons.values()):
                fix_ids = [fix_id for fix_id in reasons if reasons[fix_id] == reason]
                guard.turn_off(fix_ids, errors.get(fix_ids[0], reason))
            guard.remove_failed()
            process.off.update(*(off for _, _, off in ranks))


def _start(trainer: Trainer, started: ExitStack[Any], checkpoint: str | None) -> dict[str, Exception]:
    errors: dict[str, Exception] = {}
    for patcher, start in _SUBSCRIBERS.of(HOOK):
        try:
            start(run := started.enter_context(Run(trainer, patcher.fix_ids, checkpoint)))
        except CompatfixError:  # which all ranks have agreed on
            raise
        except Exception as error:
            errors.update(dict.fromkeys(run.fix_ids, error))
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


HOOK = Hook("transformers.trainer", _install, "run")
