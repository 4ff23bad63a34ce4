"""A loss assigned to `model.loss_function` is refused or ignored.

The property has no setter up to 4.48.2. And `nn.Module.__setattr__` files a module under `_modules` without
calling any setter, where upstream's getter never looks.
"""

from __future__ import annotations

import copy
import functools
import operator
from typing import Any

import wrapt

from compatfix.core import functions, messages
from compatfix.core.calls import CONTRADICTS
from compatfix.core.fix import Fix, Hook, source
from compatfix.core.patching import Patcher
from compatfix.core.source import loss_calls, loss_forward
from compatfix.core.versions import Span

_FITS, _MISFITS = "*", "!"


@functions.compile_time
def _fit(model_class: type, module_class: type) -> str:
    """_FITS, _MISFITS, or the keywords that the module takes if it fits only when `forward`'s extras are left out."""
    keywords = _keywords(model_class, module_class)
    if keywords == _MISFITS:
        messages.say_once(
            f"{model_class.__name__}.forward cannot call the {module_class.__name__} assigned to loss_function, "
            "because their signatures differ, so the model's default loss stays in use. Assign a module or function "
            "that takes (logits, labels, **kwargs)."
        )
    return keywords


@functools.lru_cache(maxsize=64)
def _keywords(model_class: type, module_class: Any) -> str:
    signature = functions.signature(module_class.forward)
    passes_extras = False
    for call in loss_calls(loss_forward(model_class)):
        passes_extras |= any(keyword.arg is None for keyword in call.keywords)
        try:
            signature.bind(None, *call.args, **{keyword.arg: None for keyword in call.keywords if keyword.arg})
        except TypeError:
            return _MISFITS
    return (
        " ".join(signature.parameters)
        if passes_extras and not functions.takes_any_keyword(module_class.forward)
        else _FITS
    )


def _without_extras(module: Any, keywords: str, /, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **{name: value for name, value in kwargs.items() if name in keywords.split()})


class _StandIn(wrapt.CallableObjectProxy):  # type: ignore[misc, type-arg, unused-ignore]
    """To loaders and PEFT it is the assigned module. A call goes to `instead`, which `forward` can call."""

    def __init__(self, module: Any, instead: Any) -> None:
        super().__init__(module)
        self._self_instead = instead

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            functions.signature(self.__wrapped__.forward).bind(*args, **kwargs)
        except TypeError:
            return self._self_instead(*args, **kwargs)
        return self.__wrapped__(*args, **kwargs)

    def __reduce_ex__(self, protocol: object) -> Any:
        return operator.getitem, ((self.__wrapped__,), 0)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)


def _patch(patcher: Patcher, modeling_utils: Any) -> None:
    import torch

    compiling = getattr(getattr(torch, "compiler", None), "is_compiling", lambda: False)

    def getter(stock: Any, model: Any) -> Any:
        module = model._modules.get("loss_function")
        keywords = _MISFITS if module is None else _fit(type(model), type(module))
        if keywords == _FITS:
            messages.helped(FIX.id, CONTRADICTS)
            return module
        if keywords != _MISFITS:
            instead = functools.partial(_without_extras, module, keywords)
        else:  # Not `in model.__dict__`: dynamo 2.5 puts no guard on that, and one model would run another's loss.
            instead = model._loss_function if hasattr(model, "_loss_function") else stock(model)
        return instead if module is None or compiling() else _StandIn(module, instead)

    def setter(model: Any, loss: Any) -> None:
        model._loss_function = loss  # upstream's name from 4.48.3, so a pickled model keeps it there

    def deleter(model: Any) -> None:
        del model._loss_function

    patcher.wrap_property(modeling_utils.PreTrainedModel, "loss_function", getter, fset=setter, fdel=deleter)


FIX = Fix(
    id="settable-loss-function",
    severity="wrong-training",
    summary="A loss assigned to model.loss_function is silently ignored (a module) or refused (a function).",
    symptom="Up to 4.48.2, assigning a function raises \"property 'loss_function' ... has no setter\". In every "
    "release an assigned nn.Module such as nn.CrossEntropyLoss() is ignored, so a PreTrainedModel subclass fails "
    "with \"ForCausalLMLoss() missing 1 required positional argument: 'vocab_size'\".",
    errors=["property loss_function of", "ForCausalLMLoss() missing 1 required positional argument"],
    remedy="Functions and modules can be assigned, per model. A module that the model's forward cannot call is ignored "
    "with a warning. On a PEFT wrapper, assign to model.get_base_model().loss_function.",
    upstream=source("transformers", "4.46.0", "modeling_utils.py"),
    affects=({"transformers": Span("4.46.0")},),
    bites_if=[["assigned-loss"]],
    hooks=(Hook("transformers.modeling_utils", _patch),),
)
