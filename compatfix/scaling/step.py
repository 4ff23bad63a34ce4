"""One training micro-batch: whatever upstream's step does to its loss, `backward` and the log get the right share."""

from __future__ import annotations

from typing import Any

from compatfix.core.versions import Span, loaded_in
from compatfix.runtime.patching import intercept
from compatfix.scaling import ACCUMULATION, COUNT, losses, share
from compatfix.scaling.books import Books
from compatfix.scaling.window import Share


class Step:
    """The wrappers of one run. Those of `compute_loss` and `backward` act only when upstream's step calls them."""

    def __init__(self, books: Books) -> None:
        self._books = books
        self.installed: Any = None  # the trainer's compute_loss with ours around it
        self._given: tuple[Any, Any] | None = None  # upstream's inputs and count, until it asks for the loss
        self._share: Share | None = None
        self._scales_in_place = loaded_in("transformers", Span("4.46.0", "4.46.2"))  # which would change the share

    def outermost(self, training_step: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Runs once a micro-batch, however often an override calls upstream's step."""
        books = self._books
        if books.window:
            books.window.advance()
        if books.running:
            books.running.enter(inputs)
        logged = training_step(model, inputs, *args, **kwargs)
        books.reading, books.old_style = None, False
        return books.running.leave(logged) if books.running else logged

    def run(self, stock: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run upstream's `training_step`."""
        if self._books.running:
            self._books.running.runs()
        trainer, inputs = self._books.trainer, args[1] if len(args) > 1 else kwargs.get("inputs")
        self._given = inputs, args[2] if len(args) > 2 else kwargs.get(COUNT)
        try:
            if trainer.compute_loss is self.installed:
                logged = stock(trainer, *args, **kwargs)
            else:  # a callback has wrapped it since, and the loss that counts is the outermost
                with intercept(trainer, "compute_loss", self.compute_loss):
                    logged = stock(trainer, *args, **kwargs)
            return logged if self._share is None else self._share.logged()
        finally:
            self._given = self._share = None

    def compute_loss(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Work out the share of the loss that the trainer returns."""
        if self._given is None:
            return method(*args, **kwargs)
        books, (drawn, count), self._given = self._books, self._given, None
        if books.moves_labels:
            books.note_moved(drawn, args[1])
        dropped = count is not None and COUNT not in kwargs  # by 4.47.0 and 4.48.0
        if dropped and ACCUMULATION in books.parts and losses.accepts_count(method):
            kwargs[COUNT] = count
        loss = losses.final_loss(books, method, *args, **kwargs)
        self._share = share.of_training(books, loss)
        return loss.detach().clone() if self._scales_in_place and self._share else loss

    def backward(self, method: Any, /, loss: Any, **kwargs: Any) -> Any:
        """Hand accelerate the share, times whatever it will divide it by."""
        if self._share is not None:
            divides_by = self._books.trainer.accelerator.gradient_accumulation_steps
            loss = self._share.loss if divides_by == 1 else self._share.loss * divides_by
        return method(loss, **kwargs)
