"""Reentrant checkpointing records a layer only if one of its inputs needs a gradient. Behind frozen embeddings none
does, so no layer is trained. Such a call, and no other, is made without reentrance.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

from compatfix.core.record import Fix, Hook, issue
from compatfix.core.versions import Span
from compatfix.runtime import messages
from compatfix.runtime.patching import Patcher
from compatfix.runtime.protocols import Module

_ID = "checkpointing-frozen-inputs"


class _Checkpoint:
    """Stands for torch's `checkpoint` on a model. Not a proxy, since `forward` reaches it; pickled as torch's own."""

    def __init__(self, stock: Callable[..., Any], patcher: Patcher) -> None:
        self.stock, self.patcher, self.torch = stock, patcher, sys.modules["torch"]

    def __call__(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        torch = self.torch
        recorded = any(isinstance(one, torch.Tensor) and one.requires_grad for one in args)
        if recorded or not self.patcher.on or not torch.is_grad_enabled():
            return self.stock(function, *args, **kwargs)
        output = self.stock(function, *args, **{**kwargs, "use_reentrant": False})
        first = output[0] if isinstance(output, tuple) and output else output
        if isinstance(first, torch.Tensor) and first.requires_grad and not torch._dynamo.is_compiling():
            messages.acted(_ID)
        return output

    def __deepcopy__(self, memo: dict[int, Any]) -> _Checkpoint:
        return self

    def __reduce__(self) -> Any:
        return operator.getitem, ((self.stock,), 0)


def _patch(patcher: Patcher, modeling: Any) -> None:
    def set_checkpointing(stock: Any, model: Module, /, *args: Any, **kwargs: Any) -> Any:
        given = kwargs.get("gradient_checkpointing_func")
        # Without the keyword torch is reentrant too. A function of the user's own is left alone.
        ours = isinstance(given, functools.partial) and given.func is modeling.checkpoint and not given.args
        if given is not None and ours and given.keywords.get("use_reentrant") is not False:
            kwargs["gradient_checkpointing_func"] = functools.partial(
                _Checkpoint(given.func, patcher), **given.keywords
            )
        return stock(model, *args, **kwargs)

    takes = ("gradient_checkpointing_func",)
    patcher.wrap(modeling.PreTrainedModel, "_set_gradient_checkpointing", set_checkpointing, takes=takes)


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="With gradient checkpointing, the layers behind frozen embeddings get no gradient.",
    symptom='"None of the inputs have requires_grad=True. Gradients will be None", and only the head learns; or '
    '"element 0 of tensors does not require grad and does not have a grad_fn".',
    errors=["None of the inputs have requires_grad=True", "element 0 of tensors does not require grad"],
    remedy="A layer none of whose inputs needs a gradient is checkpointed without reentrance.",
    upstream=issue(21381),
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["reentrant-checkpointing", "frozen-inputs"]],
    hooks=(Hook("transformers.modeling_utils", _patch),),
    changes_numbers=True,
    only_if="embeddings are frozen, as under LoRA, and checkpointing is reentrant, which is the default before 5.0",
)
