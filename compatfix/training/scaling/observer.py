"""Follows a loss, by identity, from the library's code that made it to Trainer. It takes notes and changes no value."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch

from compatfix.core import functions, models
from compatfix.core.hooking import hooked
from compatfix.core.patching import Patcher, Shadow, intercept
from compatfix.core.protocols import Module, Tensor, Trainer
from compatfix.core.state import process
from compatfix.training.runs.batches import field
from compatfix.training.scaling import COUNT
from compatfix.training.scaling.owners import Owners

LIGER_LOSS = "fixed_fused_linear_cross_entropy"
_is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", None) or (lambda: True)


class Call(NamedTuple):
    """A call of a model's `loss_function`, or of Liger's. The model is `handed` a copy of the loss, to add to."""

    function: Callable[..., Any]
    model: Module | None
    labels: Tensor | None
    shift_labels: Tensor | None
    given: Any  # the count
    loss: Tensor
    handed: Tensor
    compiled: bool


class Source(NamedTuple):
    """The library's code that made a loss: a model, a loss function that a user's model called, or the smoother."""

    model: Module | None
    labels: Tensor | None
    given: Any  # the count
    calls: tuple[Call, ...] = ()
    outputs: Any = None
    smoothing: dict[str, Any] | None = None  # the keywords of upstream's label smoother


class Sighting(NamedTuple):
    """A loss as it left some code. It has a `source` if no code but a library's had a hand in it."""

    loss: Tensor
    version: int
    source: Source | None
    given: Any = None  # the count
    calls: tuple[Call, ...] = ()
    through_trainer: bool = False  # it left upstream's compute_loss
    taken: Tensor | None = None  # its value as that method took it from the model or the smoother


def version_of(tensor: Tensor) -> int:
    """How often the tensor was changed in place."""
    return tensor._version if isinstance(tensor, torch.Tensor) and not tensor.is_inference() else 0


def find(sightings: list[Sighting], loss: Tensor) -> Sighting | None:
    """The latest sighting of this very loss, if it has not been changed since."""
    return next(
        (
            sighting
            for sighting in reversed(sightings)
            if sighting.loss is loss and sighting.version == version_of(loss)
        ),
        None,
    )


def loss_in(outputs: Any) -> Tensor | None:
    """The loss among a model's outputs."""
    return outputs.get("loss") if isinstance(outputs, Mapping) else (outputs if type(outputs) is tuple else [None])[0]


class Observer:
    """Watches calls of one trainer's `compute_loss`."""

    def __init__(self, trainer: Trainer, owners: Owners) -> None:
        self._trainer, self._owners, self.active = trainer, owners, False
        self._sees_inside: bool | None = None if owners.hooked or not owners.library_model else False
        self._forget()

    def __reduce__(self) -> Any:
        return type(None), ()  # a model that is copied or pickled during a call gets None for it

    def _forget(self) -> None:
        self.calls: tuple[Any, ...] = ()  # the fields of Call as plain tuples, which every torch.compile can build
        self._sightings: list[Sighting] = []
        self._inner: list[Sighting] = []
        self._handed_back: Source | None = None
        self._taken: Tensor | None = None

    def run(self, compute_loss: Callable[..., Any], model: Module, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """Call it, override and all. Gives its result, and a sighting of each loss that left the model or Trainer."""
        if self._sees_inside is None:  # a hook inside a compiled model would be traced, and compiled at every step
            self._sees_inside = not any(map(models.is_compiled, model.modules()))
        with ExitStack() as stack:
            stack.callback(self._forget)
            for holder, name, value in [(self, "active", True), (process, "observer", self)]:
                stack.enter_context(Shadow(holder, name, value))
            for part in self._owners.parts:
                stack.enter_context(Shadow(part, "_compatfix_observer", self))
            if self._sees_inside:
                for part in filter(models.computes_upstreams_loss, self._owners.scoring):
                    stack.enter_context(hooked(part, self._left_part, first=True))
                # After the user's hooks, if there are any; otherwise before an engine's, which may replace the outputs.
                outermost = models.without_torch_wrappers(model)
                stack.enter_context(hooked(outermost, self._left_own_code, first=not self._owners.hooked))
            stack.enter_context(hooked(model, self._left_model))
            return compute_loss(model, *args, **kwargs), self._sightings

    def upstream_loss(self, stock: Callable[..., Any], model: Module, inputs: Any, /, **kwargs: Any) -> Any:
        """Call upstream's `compute_loss`."""
        trainer, labels, count, smoothed = self._trainer, field(inputs, "labels"), kwargs.get(COUNT), []
        with_outputs, smoother = kwargs.pop("return_outputs", False), trainer.label_smoother
        earlier, self._taken = len(self.calls), None

        def smoothing(method: Callable[..., Tensor], /, *args: Any, **options: Any) -> Tensor:
            smoothed.append(options)
            self._taken = (loss := method(*args, **options)).detach().clone()
            return loss

        with intercept(trainer, "label_smoother", smoothing) if smoother else nullcontext():
            loss, outputs = stock(trainer, model, inputs, return_outputs=True, **kwargs)
        calls, source = tuple(Call(*call) for call in self.calls[earlier:]), None
        if smoothed and functions.is_upstream(type(functions.bare(smoother)).__call__):
            source = Source(None, labels, smoothed[0].get(COUNT), smoothing=smoothed[0])
        elif not smoothed and self._owners.loss_func is None:
            given = count if getattr(trainer, "model_accepts_loss_kwargs", False) else None
            source = self._source(labels, given, calls, outputs)
        self._sightings.append(Sighting(loss, version_of(loss), source, count, calls, True, self._taken))
        return (loss, outputs) if with_outputs else loss

    def _source(self, labels: Tensor | None, count: Any, calls: tuple[Call, ...], outputs: object) -> Source | None:
        if self._owners.library_model and (not self._owners.hooked or self._handed_back):
            return Source(self._owners.model, labels, count, calls, outputs)
        return self._handed_back

    def _left_part(self, module: Module, args: object, kwargs: dict[str, Any], outputs: object) -> None:
        within = {*map(id, module.modules()), id(None)}  # Liger's loss has no model
        calls = tuple(call for call in self._latest_calls() if id(call.model) in within)
        source, loss = Source(module, field(kwargs, "labels"), kwargs.get(COUNT), calls, outputs), loss_in(outputs)
        self._inner.append(Sighting(loss, version_of(loss), source))

    def _left_own_code(self, module: Module, args: object, kwargs: object, outputs: object) -> None:
        direct = [Sighting(one.handed, 0, Source(None, one.labels, one.given, (one,))) for one in self._latest_calls()]
        found = find(direct + self._inner, loss_in(outputs))
        self._handed_back, self._inner = found and found.source, []

    def _left_model(self, module: Module, args: object, kwargs: dict[str, Any], outputs: object) -> None:
        loss, count, calls = loss_in(outputs), kwargs.get(COUNT), self._latest_calls()
        source = self._source(field(kwargs, "labels"), count, calls, outputs)
        self._sightings.append(Sighting(loss, version_of(loss), source, count, calls))
        self._taken = loss.detach().clone() if source and isinstance(loss, torch.Tensor) and loss.ndim < 3 else None

    def _latest_calls(self) -> tuple[Call, ...]:
        """Those of the forward pass that is running."""
        earlier = sum(len(one.calls) for one in self._sightings if not one.through_trainer)
        return tuple(Call(*call) for call in self.calls[earlier:])


# From here on, the code runs inside a model's `forward`, so torch.compile must be able to trace it.


def _record(observer: Observer, model: Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    loss = function(*args, **kwargs)
    handed = loss.clone() if isinstance(loss, torch.Tensor) else loss
    labels = args[1] if len(args) > 1 else kwargs.get("labels")
    call = (function, model, labels, kwargs.get("shift_labels"), kwargs.get(COUNT), loss, handed, _is_compiling())
    observer.calls = observer.calls + (call,)
    return handed


def _loss_function(stock: Callable[[Module], Any], model: Module) -> Any:
    function, observer = stock(model), model._compatfix_observer
    if observer is None or not callable(function):
        return function
    function = getattr(function, "_self_instead", function)  # what stands in for a module that forward cannot call
    return function if isinstance(function, torch.nn.Module) else partial(_record, observer, model, function)


def _fused_loss(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result, observer = stock(*args, **kwargs), process.observer
    if observer is None:
        return result
    loss = result if isinstance(result, torch.Tensor) else result.loss
    count, handed = args[3] if len(args) > 3 else kwargs.get(COUNT), loss.clone()
    observer.calls = observer.calls + ((stock, None, None, None, count, loss, handed, _is_compiling()),)
    return handed if result is loss else dataclasses.replace(result, loss=handed)


def install(patcher: Patcher, module: Any) -> None:
    """Let an observer see the calls of a model's `loss_function`, or of Liger's fused loss that takes its place."""
    if hasattr(module, LIGER_LOSS):
        if functions.parameters(getattr(module, LIGER_LOSS))[3:4] == [COUNT]:  # otherwise the loss stays unknown
            patcher.wrap(module, LIGER_LOSS, _fused_loss, traced=True)
    elif hasattr(getattr(module, "PreTrainedModel", None), "loss_function"):
        patcher.set(module.PreTrainedModel, "_compatfix_observer", None)
        patcher.wrap_property(module.PreTrainedModel, "loss_function", _loss_function)
