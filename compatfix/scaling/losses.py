"""The two places where a loss is seen: as upstream's `compute_loss` returns it, and as an override does."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from compatfix.runtime import functions
from compatfix.runtime.patching import Shadow
from compatfix.scaling import COUNT, share
from compatfix.scaling.books import OPEN, Books
from compatfix.scaling.reading import COUNTED, MEAN, UNKNOWN, Reading
from compatfix.scaling.window import LABELS, SHIFTED, field


def upstream_loss(stock: Any, trainer: Any, /, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps `Trainer.compute_loss`: reads the loss, and corrects its count."""
    books = OPEN.get(id(trainer))
    if books is None:
        return stock(trainer, model, inputs, *args, **kwargs)
    if args:
        kwargs.update(zip(("return_outputs", COUNT), args))
    with_outputs, count = kwargs.pop("return_outputs", False), kwargs.get(COUNT)
    labels = field(inputs, "labels")
    smoothing = _Smoothing(trainer.label_smoother) if trainer.label_smoother is not None else None
    with books.reader.witness:
        if smoothing is None:
            loss, outputs = stock(trainer, model, inputs, return_outputs=True, **kwargs)
        else:
            with Shadow(trainer, "label_smoother", smoothing):
                loss, outputs = stock(trainer, model, inputs, return_outputs=True, **kwargs)
        ranks, batch = books.multiplier(count) if books.ranks > 1 else 1, books.batch_with(labels)
        if books.owner.has_loss_func:
            reading = Reading(loss, UNKNOWN, ranks=ranks)
        elif smoothing and smoothing.called:
            reading = smoothing.read(loss, ranks, batch is not None)
        else:
            given = count if count is not None and trainer.model_accepts_loss_kwargs else None
            reading = books.reader.read(loss, outputs, batch, given, ranks, books.owner.opted_out)
    mended = _keep(books, reading, count)
    if mended is not loss and field(outputs, "loss") is loss:
        outputs["loss"] = mended
    return (mended, outputs) if with_outputs else mended


def _keep(books: Books, reading: Reading, count: Any) -> Any:
    """Note the reading, and give its loss with the count corrected."""
    if reading.kind == COUNTED and (books.window is None or count is not books.window.count):
        reading = Reading(reading.loss, UNKNOWN, ranks=reading.ranks)  # an override passed a count of its own
    books.reading = reading = share.recounted(books, reading) if reading.kind == COUNTED else reading
    return reading.loss


class _Smoothing:
    """Stands in for the label smoother during one call, to see how it is used."""

    def __init__(self, smoother: Any) -> None:
        self.__wrapped__, self.called = smoother, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.called, self._options = True, kwargs
        return self.__wrapped__(*args, **kwargs)

    def read(self, loss: Any, ranks: int, own_labels: bool) -> Reading:
        if not functions.is_upstream(type(functions.bare(self)).__call__):
            return Reading(loss, UNKNOWN, ranks=ranks)
        targets = (SHIFTED if self._options.get("shift_labels") else LABELS) if own_labels else None
        return Reading(loss, MEAN if self._options.get(COUNT) is None else COUNTED, targets, ranks)


def final_loss(books: Books, compute_loss: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Call the trainer's `compute_loss`, override and all, and leave a reading of what the model gave it."""
    books.reading = None
    # A hook on a module that is compiled in place would be traced, and recompiled at every step.
    if not books.owner.overridden or getattr(model, "_compiled_call_impl", None) is not None:
        return compute_loss(model, inputs, *args, **kwargs)
    direct: list[tuple[Reading, Any]] = []

    def on_output(module: Any, positional: Any, keywords: Any, outputs: Any) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs[0] if type(outputs) is tuple else None
        if loss is not None:
            batch, count = books.batch_with(field(keywords, "labels")), keywords.get(COUNT)
            direct.append((books.reader.read(loss, outputs, batch, count, 1, books.owner.opted_out), count))

    with books.reader.witness, _hooked(model, on_output):
        result = compute_loss(model, inputs, *args, **kwargs)
    loss = result[0] if isinstance(result, tuple) else result
    if books.reading is None and len(direct) == 1 and direct[0][0].is_of(loss):
        loss = _keep(books, *direct[0])
        return (loss, *result[1:]) if isinstance(result, tuple) else loss
    return result


@contextmanager
def _hooked(model: Any, hook: Any) -> Iterator[None]:
    """A forward hook that a copy of the model does not get, should the override make one."""

    def state() -> Any:
        kept = dict(getattr(type(model), "__getstate__", vars)(model))
        kept.pop("__getstate__", None)
        for name in ("_forward_hooks", "_forward_hooks_with_kwargs"):
            kept[name] = OrderedDict((key, value) for key, value in kept[name].items() if key != handle.id)
        return kept

    handle = model.register_forward_hook(hook, with_kwargs=True)
    with handle, Shadow(model, "__getstate__", state):
        yield


def accepts_count(compute_loss: Any) -> bool:
    """Whether the method can be given `num_items_in_batch`."""
    parameters = inspect.signature(compute_loss, follow_wrapped=False).parameters
    return COUNT in parameters or any(one.kind is one.VAR_KEYWORD for one in parameters.values())
