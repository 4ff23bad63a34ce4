"""Gathers what an evaluation's batch gave, and trims the rows that pad the last batch, and nothing else.

accelerate cuts every tensor of that batch to the number of its real rows, whatever the tensor's first dimension counts.
Seq2SeqTrainer, which may generate several sequences a row, avoids that by cutting nothing.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from compatfix.core import gate, messages
from compatfix.core.calls import Call
from compatfix.core.fix import Hook
from compatfix.core.patching import intercept
from compatfix.core.protocols import Trainer

NESTED, SEQ2SEQ = "nested-labels", "seq2seq-rows"


def _leaves(data: Any) -> Iterator[Any]:
    if isinstance(data, (Mapping, list, tuple)):
        for one in data.values() if isinstance(data, Mapping) else data:
            yield from _leaves(one)
    else:
        yield data


def _lengths(data: Any) -> list[int | None]:
    return [len(leaf) if getattr(leaf, "ndim", 0) else None for leaf in _leaves(data)]


def _each(change: Callable[[Any], Any], data: Any) -> Any:
    return sys.modules["accelerate.utils"].recursively_apply(change, data)


class _Gather:
    """Stands for a trainer's `gather_function` during one evaluation."""

    def __init__(self, trainer: Trainer, loader: Any, fix_id: str) -> None:
        self.accelerator, self.stock, self.fix_id = trainer.accelerator, trainer.gather_function, fix_id
        self.size, self.ranks = loader.total_batch_size, trainer.accelerator.num_processes

    def __call__(self, data: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:  # a subclass's own call
            return self.stock(data, *args, **kwargs)
        state = self.accelerator.gradient_state
        real = state.remainder if state.end_of_dataloader and state.remainder > 0 else self.size
        if self.ranks == 1:
            return self.stock(data) if real == self.size else self._alone(data, real)
        fields = data if type(data) is tuple else (data,)
        if any(map(self._is_by_row, fields)):
            gathered = tuple(self._rows(field, real) if self._is_by_row(field) else self(field) for field in fields)
            return gathered if type(data) is tuple else gathered[0]
        as_objects = getattr(self.stock, "keywords", {}).get("use_gather_object")
        if real == self.size or as_objects or None in _lengths(data):
            return self.stock(data)
        gathered = self.accelerator.gather(data)
        if self.fix_id == SEQ2SEQ:
            messages.acted(
                SEQ2SEQ, "the duplicates that pad the last batch were evaluated too", "each example now counts once"
            )
        elif set(_lengths(gathered)) != {self.size}:
            self._acted()
        return _each(lambda one: one if len(one) % self.size else one[: real * len(one) // self.size], gathered)

    def _acted(self) -> None:
        messages.acted(
            self.fix_id,
            "gathering the last batch cut or mixed the labels or outputs of single examples",
            "they are now kept whole",
        )

    def _is_by_row(self, data: Any) -> bool:
        """Whether it may be a list with an entry for each row. Every rank answers alike."""
        return type(data) is list and len(data) * self.ranks == self.size and not isinstance(data[0], (str, int, float))

    def _rows(self, entries: list[Any], real: int) -> Any:
        utils = sys.modules["accelerate.utils"]
        everyones = utils.gather_object(utils.send_to_device(entries, "cpu"))
        if not isinstance(entries[0], Mapping) and set(_lengths(everyones)) == {len(entries)}:
            return [self(entry) for entry in entries]  # it lists whole batches, as many as a batch has rows
        self._acted()
        return utils.send_to_device(everyones[:real], self.accelerator.device)

    def _alone(self, data: Any, real: int) -> Any:
        """Nothing pads the batch of a single process, unless the collator does. Only the loss is repeated."""

        def trimmed(one: Any) -> Any:
            if type(one) is list and len(one) in (real, self.size) and set(_lengths(one)) != {self.size}:
                return one[:real]
            if type(one) in (list, tuple):
                return type(one)(map(trimmed, one))
            if type(one) is dict:
                return {name: trimmed(value) for name, value in one.items()}
            return _each(lambda tensor: tensor[:real] if tensor.ndim and len(tensor) == self.size else tensor, one)

        is_loss = getattr(data, "ndim", 0) == 1 and data.is_floating_point() and len(data) % self.size == 0
        if self.fix_id == SEQ2SEQ:
            if is_loss:
                messages.acted(SEQ2SEQ)
            return data[:real] if is_loss else data
        stock = self.stock(data)
        kept = stock if is_loss else trimmed(data)
        if _lengths(kept) == _lengths(stock):
            return stock
        self._acted()
        return kept


def _fault(trainer: Trainer) -> str | None:
    """Which fix the trainer's way of gathering calls for. A function of the user's own calls for none."""
    function, accelerator = trainer.gather_function, trainer.accelerator
    if function == accelerator.gather:
        return SEQ2SEQ if "_gen_kwargs" in vars(trainer) else None
    return (
        NESTED
        if (function.func if isinstance(function, partial) else function) == accelerator.gather_for_metrics
        else None
    )


def _gather_rightly(fix_id: str, call: Call) -> None:
    if _fault(trainer := call.instance) != fix_id:
        return
    with suppress(AttributeError, TypeError):  # not accelerate's loader, or one whose batches have no one size
        if (gather := _Gather(trainer, call["dataloader"], fix_id)).size:
            call.enter(
                intercept(trainer, "gather_function", lambda _, *args, **kwargs: gather(*args, **kwargs), fix_id)
            )


def hook(fix_id: str) -> Hook:
    """That of either fix."""
    return gate.before(
        "transformers.trainer:Trainer.evaluation_loop", partial(_gather_rightly, fix_id), takes=("dataloader",)
    )
