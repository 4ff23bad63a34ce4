"""Connects the mechanism to Trainer. The training loop itself stays upstream's."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from transformers.trainer_utils import has_length

from compatfix.core.versions import Span, loaded_in
from compatfix.errors import PatchError
from compatfix.runtime import functions, messages
from compatfix.runtime.patching import Patcher, intercept
from compatfix.scaling import ACCUMULATION, EVAL_RANKS, PARTS, WINDOW, backends, losses, ownership, share
from compatfix.scaling.books import OPEN, Books
from compatfix.scaling.running import RunningWindow
from compatfix.scaling.step import Step


def install(patcher: Patcher, trainer_class: Any) -> None:
    """Wrap the methods of Trainer that the mechanism needs."""
    step, loss = (functions.innermost(getattr(trainer_class, name)) for name in ("training_step", "compute_loss"))
    if not functions.is_upstream(step):
        raise PatchError("other code has replaced Trainer.training_step")
    ownership.install(patcher, trainer_class)
    patcher.around(trainer_class, "_inner_training_loop", _training)
    patcher.wrap(trainer_class, "training_step", _upstream_step, takes=("model", "inputs"))
    if functions.is_upstream(loss):  # one that was put in its place is an override like any other
        patcher.wrap(trainer_class, "compute_loss", losses.upstream_loss, takes=("model", "inputs", "return_outputs"))
    if hasattr(trainer_class, "get_batch_samples"):
        patcher.wrap(trainer_class, "prediction_step", _prediction_step)
        counter = "_get_num_items_in_batch"
        patcher.wrap(trainer_class, counter if hasattr(trainer_class, counter) else "get_batch_samples", _stock_count)


def _stock_count(stock: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Remember upstream's own count, to tell it from one that a subclass makes."""
    result = stock(trainer, *args, **kwargs)
    if books := OPEN.get(id(trainer)):
        books.stock_count = result[1] if isinstance(result, tuple) else result
    return result


@contextmanager
def _training(trainer: Any) -> Iterator[None]:
    parts = backends.in_force(trainer, (*PARTS, WINDOW))
    with ExitStack() as stack:
        if parts:
            books = Books(trainer, parts, training=True)
            stack.enter_context(books.opened())
            books.step = step = Step(books)
            stack.enter_context(intercept(trainer, "training_step", step.outermost))
            stack.enter_context(intercept(trainer, "compute_loss", step.compute_loss))
            step.installed = trainer.compute_loss
            stack.enter_context(intercept(trainer.accelerator, "backward", step.backward))
            stack.enter_context(intercept(trainer, "log", partial(_log, books)))
            if loaded_in("transformers", Span("4.46.0")):
                stack.enter_context(intercept(trainer, "get_batch_samples", partial(_draw, books)))
            elif _can_rescale(trainer):
                books.running = running = RunningWindow(trainer)
                accumulate = partial(_accumulate, trainer.accelerator, running)
                stack.enter_context(intercept(trainer.accelerator, "accumulate", accumulate))
            if ACCUMULATION in parts and loaded_in("transformers", Span(fixed="4.52.0")):
                stack.enter_context(intercept(trainer, "get_train_dataloader", partial(_loader, trainer)))
        yield


def _can_rescale(trainer: Any) -> bool:
    """Whether the gradient within a window is local, and made only of what upstream's step put there."""
    each_batch = trainer.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False)
    steps = (vars(parent).get("training_step") for parent in type(trainer).__mro__)
    own_backward = any(functions.mentions(step, "backward") and not functions.is_upstream(step) for step in steps)
    return not (each_batch or own_backward or "lomo" in str(trainer.args.optim).lower())


def _accumulate(accelerator: Any, running: RunningWindow, stock: Any, *models: Any) -> Any:
    """Have accelerate reduce gradients on the batch that Trainer steps after; they differ in a very short epoch."""
    accelerator.step = accelerator.gradient_accumulation_steps - 1 if running.next_is_last() else 0
    return stock(*models)


def _loader(trainer: Any, get_train_dataloader: Any) -> Any:
    """Warn where the plan, which these releases round down, ends short of the epochs asked for."""
    loader, arguments = get_train_dataloader(), trainer.args
    steps, epochs = arguments.gradient_accumulation_steps, arguments.num_train_epochs
    batches = len(loader) if arguments.max_steps <= 0 and has_length(loader) else 0
    spanning = loaded_in("transformers", Span(fixed="4.46.0")) and epochs > 1
    if batches % steps and (batches > steps or spanning):
        messages.say_once(
            f"an epoch has {batches} batches, which {steps} accumulation steps do not divide. This release rounds its "
            f"plan down, so training ends short of the {epochs:g} epochs asked for. Set max_steps to train for longer."
        )
    return loader


def _draw(books: Books, get_batch_samples: Any, *args: Any, **kwargs: Any) -> Any:
    batches, count = get_batch_samples(*args, **kwargs)
    if not isinstance(batches, list) or len(batches) > books.trainer.args.gradient_accumulation_steps:
        books.window = None  # an override draws something other than one window
        return batches, count
    return batches, books.open_window(batches, count)


def _log(books: Books, log: Any, *args: Any, **kwargs: Any) -> Any:
    books.report_counts()
    return log(*args, **kwargs)


def _upstream_step(stock: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    books = OPEN.get(id(trainer))
    return books.step.run(stock, args, kwargs) if books and books.step else stock(trainer, *args, **kwargs)


def _prediction_step(stock: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    outer = OPEN.get(id(trainer))
    parts = outer.parts if outer else backends.in_force(trainer, PARTS)
    if not parts:
        return stock(trainer, *args, **kwargs)
    books = Books(trainer, parts, training=False)

    def count(method: Any, batches: Any, *rest: Any, **options: Any) -> Any:
        return books.open_window(batches, method(batches, *rest, **options))

    def compute_loss(method: Any, *rest: Any, **options: Any) -> Any:
        result = losses.final_loss(books, method, *rest, **options)
        reading = books.reading
        if EVAL_RANKS in parts and reading and isinstance(result, tuple) and reading.is_of(result[0]):
            return (share.of_evaluation(books, reading), *result[1:])
        return result

    with ExitStack() as stack:
        stack.enter_context(books.opened())
        stack.enter_context(intercept(trainer, "compute_loss", compute_loss))
        if hasattr(trainer, "_get_num_items_in_batch"):
            stack.enter_context(intercept(trainer, "_get_num_items_in_batch", count))
        return stock(trainer, *args, **kwargs)
