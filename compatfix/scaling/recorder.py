"""Records the calls of a model's loss function while Trainer computes a loss, in a way that compiles."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from compatfix.runtime.patching import Patcher
from compatfix.runtime.protocols import Module
from compatfix.runtime.state import process
from compatfix.scaling import COUNT

LIGER_LOSS = "fixed_fused_linear_cross_entropy"
_ATTRIBUTE = "_compatfix_recorder"
_is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", None) or (lambda: True)


class Recorder:
    """A context in which these models' calls are recorded. It is on a model for the length of one loss only."""

    def __init__(self, models: list[Module], copies: bool) -> None:
        self.copies = copies
        # The fields of `observer.Call` as plain tuples, which every torch.compile can build.
        self.calls: tuple[Any, ...] = ()
        self._spaces = [vars(model) for model in models]

    def __enter__(self) -> None:
        self.calls, process.recorder = (), self
        for space in self._spaces:
            space[_ATTRIBUTE] = self

    def __exit__(self, *exception: object) -> None:
        self.calls, process.recorder = (), None
        for space in self._spaces:
            space.pop(_ATTRIBUTE, None)

    def __reduce__(self) -> Any:
        return type(None), ()  # a model that is copied or pickled meanwhile gets None

    def take(self) -> tuple[Any, ...]:
        """The calls since the last time."""
        calls, self.calls = self.calls, ()
        return calls


def _record(recorder: Recorder, model: Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    loss = function(*args, **kwargs)
    handed = loss.clone() if recorder.copies and isinstance(loss, torch.Tensor) else loss
    labels = args[1] if len(args) > 1 else kwargs.get("labels")
    call = (function, model, labels, kwargs.get("shift_labels"), kwargs.get(COUNT), loss, handed, _is_compiling())
    recorder.calls = recorder.calls + (call,)
    return handed


def _loss_function(stock: Callable[[Module], Any], model: Module) -> Any:
    function, recorder = stock(model), model._compatfix_recorder
    if recorder is None or not callable(function):
        return function
    function = getattr(function, "_self_instead", function)  # what stands in for a module that forward cannot call
    return function if isinstance(function, torch.nn.Module) else functools.partial(_record, recorder, model, function)


def install(patcher: Patcher, modeling_utils: ModuleType) -> None:
    """Let a recorder see the calls of the `loss_function` property, on the releases that have it."""
    if "loss_function" in vars(modeling_utils.PreTrainedModel):
        patcher.set(modeling_utils.PreTrainedModel, _ATTRIBUTE, None)
        patcher.wrap_property(modeling_utils.PreTrainedModel, "loss_function", _loss_function)


def _fused_loss(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result, recorder = stock(*args, **kwargs), process.recorder
    if recorder is None:
        return result
    loss = result if isinstance(result, torch.Tensor) else result.loss
    handed = loss.clone() if recorder.copies else loss
    count = args[3] if len(args) > 3 else kwargs.get(COUNT)
    recorder.calls = recorder.calls + ((stock, None, None, None, count, loss, handed, _is_compiling()),)
    if handed is loss:
        return result
    return handed if result is loss else dataclasses.replace(result, loss=handed)


def install_in_liger(patcher: Patcher, loss_utils: ModuleType) -> None:
    """Let a recorder see Liger's fused loss, which takes the place of `loss_function` in training."""
    function = getattr(loss_utils, LIGER_LOSS, None)
    if function is not None and function.__code__.co_varnames[3:4] == (COUNT,):  # otherwise the loss stays unknown
        patcher.wrap(loss_utils, LIGER_LOSS, _fused_loss, traced=True)
