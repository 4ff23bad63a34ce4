"""Records the calls of `model.loss_function` while Trainer computes a loss, in a way that compiles.

A witness is on the model for the length of one call only.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from compatfix.runtime.patching import Patcher
from compatfix.scaling import COUNT

_ATTRIBUTE = "_compatfix_witness"


class Call(NamedTuple):
    """One call. `loss` is the result. The model got `handed` and may change it in place: a copy, if that matters."""

    function: Any
    owner: Any
    labels: Any
    shift_labels: Any
    divisor: Any
    loss: Any
    handed: Any


class Witness:
    """Watches these models. As a context, it forgets what it saw before."""

    def __init__(self, models: list[Any], copies: bool) -> None:
        self.copies = copies
        self._spaces = [vars(model) for model in models]
        self._depth = 0
        self.seen: tuple[Any, ...] = ()
        self.saw_module = False

    def __enter__(self) -> None:
        self._depth += 1
        self.seen, self.saw_module = (), False
        for space in self._spaces:
            space[_ATTRIBUTE] = self

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            self.seen = ()
            for space in self._spaces:
                space.pop(_ATTRIBUTE, None)

    def __reduce__(self) -> Any:
        return type(None), ()  # a model that is copied or pickled during the call gets None

    def calls(self) -> list[Call]:
        """What was seen since the context was entered."""
        return [Call(*call) for call in self.seen]


def install(patcher: Patcher, model_class: Any) -> None:
    """Let a witness see the calls of the `loss_function` property, on the releases that have it."""
    from torch import Tensor, nn

    def record(witness: Witness, model: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        loss = function(*args, **kwargs)
        handed = loss.clone() if witness.copies and isinstance(loss, Tensor) else loss
        labels = args[1] if len(args) > 1 else kwargs.get("labels")
        call = (function, model, labels, kwargs.get("shift_labels"), kwargs.get(COUNT), loss, handed)
        witness.seen = witness.seen + (call,)
        return handed

    def getter(stock: Any, model: Any) -> Any:
        function, witness = stock(model), model._compatfix_witness
        if witness is None or not callable(function):
            return function
        if isinstance(function, nn.Module):
            witness.saw_module = True
            return function
        return functools.partial(record, witness, model, function)

    if "loss_function" in vars(model_class):
        patcher.set(model_class, _ATTRIBUTE, None)
        patcher.wrap_property(model_class, "loss_function", getter)
