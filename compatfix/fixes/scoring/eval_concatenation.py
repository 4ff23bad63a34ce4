"""The evaluation loop joins each batch's results to all earlier ones, so its time grows with the square of the rows.
Here they are kept in a list, and joined once at the end.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from compatfix.core import messages
from compatfix.core.calls import SAME_RESULT
from compatfix.core.fix import Fix, Hook, source
from compatfix.core.patching import Patcher
from compatfix.core.protocols import Trainer
from compatfix.core.versions import Span
from compatfix.errors import PatchError

_evaluating: ContextVar[bool] = ContextVar("evaluating", default=False)


def _patch_container(patcher: Patcher, trainer_module: Any) -> None:
    from compatfix.fixes.scoring._joining import Results

    stock = trainer_module.EvalLoopContainer
    if unknown := {name for name in vars(stock) if name[0] != "_"} - {"add", "to_cpu_and_numpy", "get_arrays"}:
        raise PatchError(f"EvalLoopContainer has a new member, {min(unknown)}")

    class Container(Results):
        to_cpu_and_numpy, get_arrays = Results.leave_the_device, Results.whole

    def container(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        made = stock(*args, **kwargs)
        messages.helped(FIX.id, SAME_RESULT)
        return Container(made.padding_index) if made.do_nested_concat else made

    patcher.wrap(trainer_module, "EvalLoopContainer", container)


def _patch_functions(patcher: Patcher, trainer_module: Any) -> None:
    """Before 4.40 the loop has no container, so one stands for the tensors between its two functions."""
    from compatfix.fixes.scoring._joining import Results

    def evaluate(stock: Callable[..., Any], trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
        token = _evaluating.set(trainer.args.eval_accumulation_steps is None)  # with it, arrays are joined too
        try:
            return stock(trainer, *args, **kwargs)
        finally:
            _evaluating.reset(token)

    def concatenate(stock: Any, /, tensors: Any, new_tensors: Any, padding_index: int = -100) -> Any:
        if not _evaluating.get():
            return stock(tensors, new_tensors, padding_index)
        messages.helped(FIX.id, SAME_RESULT)
        results = tensors
        if not isinstance(results, Results):
            results = Results(padding_index)
            results.add(tensors)
        results.add(new_tensors)
        return results

    def numpify(stock: Any, /, tensors: Any) -> Any:
        return tensors.whole() if isinstance(tensors, Results) else stock(tensors)

    patcher.wrap(trainer_module.Trainer, "evaluation_loop", evaluate)
    patcher.wrap(trainer_module, "nested_concat", concatenate)
    patcher.wrap(trainer_module, "nested_numpify", numpify)


def _patch(patcher: Patcher, trainer_module: Any) -> None:
    (_patch_container if hasattr(trainer_module, "EvalLoopContainer") else _patch_functions)(patcher, trainer_module)


FIX = Fix(
    id="eval-concatenation",
    severity="waste",
    summary="evaluate() and predict() copy all earlier results again for each batch.",
    symptom="The progress bar slows down as it goes: ten times the examples take up to a hundred times as long.",
    remedy="The results are joined once, at the end, with the same padding and nesting.",
    upstream=source("transformers", "5.27.1", "trainer_pt_utils.py"),
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["evaluated"], ["predicted"]],
    hooks=(Hook("transformers.trainer", _patch),),
)
