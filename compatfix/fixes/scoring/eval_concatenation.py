"""The evaluation loop joins each batch's results to all earlier ones, so its time grows with the square of the rows.
Here they are kept in a list, and joined once at the end.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from compatfix.core.record import Fix, Hook, source
from compatfix.core.versions import Span
from compatfix.runtime.patching import Patcher

_evaluating: ContextVar[bool] = ContextVar("evaluating", default=False)


def _patch_container(patcher: Patcher, trainer_module: Any) -> None:
    from transformers.trainer_pt_utils import nested_concat

    from compatfix.fixes.scoring import joining

    class Joined(trainer_module.EvalLoopContainer):
        def __init__(self, do_nested_concat: bool = True, *args: Any, **kwargs: Any) -> None:
            super().__init__(False, *args, **kwargs)
            self.joins = do_nested_concat

        def add(self, tensors: Any) -> None:
            super().add(joining.copied(tensors) if self.joins else tensors)

        def get_arrays(self) -> Any:
            batches = super().get_arrays()
            if not self.joins or not batches:
                return batches
            self.arrays = [joining.joined(batches, self.padding_index, nested_concat)]
            return self.arrays[0]

    patcher.set(trainer_module, "EvalLoopContainer", Joined)


class _Batches(list[Any]):
    """Stands for the tensors so far, between the loop's two functions."""


def _patch_functions(patcher: Patcher, trainer_module: Any) -> None:
    """Before 4.40 the loop has no container."""
    from transformers.trainer_pt_utils import nested_concat, nested_numpify

    from compatfix.fixes.scoring import joining

    @contextmanager
    def evaluating(trainer: Any) -> Iterator[None]:
        token = _evaluating.set(trainer.args.eval_accumulation_steps is None)  # with it, arrays are joined too
        try:
            yield
        finally:
            _evaluating.reset(token)

    def concatenate(stock: Any, /, tensors: Any, new_tensors: Any, padding_index: int = -100) -> Any:
        if not _evaluating.get():
            return stock(tensors, new_tensors, padding_index)
        batches = tensors if isinstance(tensors, _Batches) else _Batches([joining.copied(tensors)])
        batches.append(joining.copied(new_tensors))
        return batches

    def numpify(stock: Any, /, tensors: Any) -> Any:
        if not isinstance(tensors, _Batches):
            return stock(tensors)
        tensors[:] = map(nested_numpify, tensors)
        return joining.joined(tensors, -100, nested_concat)

    patcher.around(trainer_module.Trainer, "evaluation_loop", evaluating)
    patcher.wrap(trainer_module, "nested_concat", concatenate)
    patcher.wrap(trainer_module, "nested_numpify", numpify)


def _patch(patcher: Patcher, trainer_module: Any) -> None:
    (_patch_container if hasattr(trainer_module, "EvalLoopContainer") else _patch_functions)(patcher, trainer_module)


FIX = Fix(
    id="eval-concatenation",
    severity="waste",
    summary="evaluate() and predict() copy all earlier results again for each batch.",
    symptom="The progress bar slows down as it goes: ten times the rows take up to a hundred times as long.",
    remedy="The results are joined once, at the end, with the same padding and nesting.",
    upstream=source("transformers", "5.27.1", "trainer_pt_utils.py"),
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["evaluated"], ["predicted"]],
    hooks=(Hook("transformers.trainer", _patch),),
)
