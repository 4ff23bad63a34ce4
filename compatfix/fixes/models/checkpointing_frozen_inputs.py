"""Reentrant checkpointing records a layer only if one of its inputs needs a gradient. Behind frozen embeddings none
does, so no layer is trained. A layer with something to train is then given an input that needs one.

It has not been tested under DeepSpeed or FSDP.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from compatfix.core import messages
from compatfix.core.fix import OWN_MODEL, TRAINING, Fix, Hook, issue
from compatfix.core.patching import Patcher
from compatfix.core.protocols import Module
from compatfix.core.versions import Span

_ID = "checkpointing-frozen-inputs"

# Whether the options of the call that turns checkpointing on are upstream's defaults.
_by_default: ContextVar[bool] = ContextVar("by_default", default=False)


def _is_frozen(function: Any) -> bool:
    """Whether it is known to be a layer with nothing to train."""
    while isinstance(function, functools.partial):
        function = function.func
    layer = getattr(function, "__self__", function)
    return hasattr(layer, "_parameters") and not any(weight.requires_grad for weight in layer.parameters())


class _Checkpoint:
    """Stands for torch's `checkpoint` on a model. Not a proxy, since `forward` reaches it; pickled as torch's own."""

    def __init__(self, stock: Callable[..., Any], patcher: Patcher, asked: bool) -> None:
        self.stock, self.patcher, self.asked, self.torch = stock, patcher, asked, sys.modules["torch"]

    def __call__(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        torch = self.torch
        recorded = any(isinstance(one, torch.Tensor) and one.requires_grad for one in args)
        if recorded or not self.patcher.on or not torch.is_grad_enabled():
            return self.stock(function, *args, **kwargs)
        if torch._dynamo.is_compiling():  # a traced layer gets its gradient, and marking an input would break the graph
            return self.stock(function, *args, **(kwargs if self.asked else {**kwargs, "use_reentrant": False}))
        floats = [at for at, one in enumerate(args) if isinstance(one, torch.Tensor) and one.is_floating_point()]
        if not floats or _is_frozen(function):
            return self.stock(function, *args, **kwargs)
        messages.acted(_ID)
        at = floats[0]
        return self.stock(function, *args[:at], args[at].detach().requires_grad_(), *args[at + 1 :], **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Checkpoint:
        return self

    def __reduce__(self) -> Any:
        return operator.getitem, ((self.stock,), 0)


def _enable(stock: Any, model: Module, /, *args: Any, **kwargs: Any) -> Any:
    token = _by_default.set(all(one is None for one in (*args, *kwargs.values())))
    try:
        return stock(model, *args, **kwargs)
    finally:
        _by_default.reset(token)


def _patch(patcher: Patcher, modeling: Any) -> None:
    def set_checkpointing(stock: Any, model: Module, /, *args: Any, **kwargs: Any) -> Any:
        given = kwargs.get("gradient_checkpointing_func")
        # Without the keyword torch is reentrant too. A function of the user's own is left alone.
        ours = isinstance(given, functools.partial) and given.func is modeling.checkpoint and not given.args
        if given is not None and ours and given.keywords.get("use_reentrant") is not False:
            asked = bool(given.keywords.get("use_reentrant")) and not _by_default.get()
            checkpoint = _Checkpoint(given.func, patcher, asked)
            kwargs["gradient_checkpointing_func"] = functools.partial(checkpoint, **given.keywords)
        return stock(model, *args, **kwargs)

    takes = ("gradient_checkpointing_func",)
    patcher.wrap(modeling.PreTrainedModel, "_set_gradient_checkpointing", set_checkpointing, takes=takes)
    patcher.wrap(modeling.PreTrainedModel, "gradient_checkpointing_enable", _enable)


_EVENTS = (
    "transformers.modeling_utils:PreTrainedModel.gradient_checkpointing_enable",
    *TRAINING,
    *OWN_MODEL,
)

FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="With gradient checkpointing, the layers behind frozen embeddings get no gradient.",
    symptom='"None of the inputs have requires_grad=True. Gradients will be None", and only the head learns; or '
    '"element 0 of tensors does not require grad and does not have a grad_fn".',
    errors=["None of the inputs have requires_grad=True", "element 0 of tensors does not require grad"],
    remedy="A layer with weights to train is given an input that needs a gradient. It stays reentrant.",
    upstream=issue(21381),
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["reentrant-checkpointing", "frozen-inputs"]],
    hooks=(Hook("transformers.modeling_utils", _patch, when=_EVENTS),),
    changes_numbers=True,
    only_if="embeddings are frozen, as under LoRA, and checkpointing is reentrant, which is the default before 5.0",
)
