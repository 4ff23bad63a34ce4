"""Follows a loss from the code that made it to Trainer, by identity. It only takes notes, and changes no value."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from compatfix.runtime import functions, models
from compatfix.runtime.patching import Proxy, Shadow
from compatfix.runtime.protocols import Module, Tensor, Trainer
from compatfix.scaling import COUNT
from compatfix.scaling.owners import Owners
from compatfix.scaling.recorder import Recorder
from compatfix.scaling.window import field

ADDED_LOSSES = ("aux_loss", "z_loss")  # micro-batch means that upstream's models add to a counted loss


class Call(NamedTuple):
    """A recorded call that gave `loss`. The model got `handed` and may change it in place: a copy, if that matters."""

    function: Callable[..., Any]
    model: Module | None
    labels: Tensor | None
    shift_labels: Tensor | None
    count: Tensor | int | None  # type: ignore[assignment]
    loss: Tensor
    handed: Tensor
    compiled: bool


class Source(NamedTuple):
    """A library's model, or a library's loss function that a user's model called, and what it was given."""

    model: Module | None
    labels: Tensor | None
    calls: tuple[Call, ...]
    outputs: Any = None
    smoothing: dict[str, Any] | None = None  # the keywords of upstream's label smoother, if that made the loss


class Sighting(NamedTuple):
    """A loss as it left some code. It has a `source` if no code but a library's had a hand in it."""

    loss: Tensor
    version: int
    source: Source | None
    count: Tensor | int | None = None  # type: ignore[assignment]
    through_trainer: bool = False  # it left upstream's compute_loss, which may have multiplied it
    calls: tuple[Call, ...] = ()


def version_of(tensor: Tensor) -> int:
    """How often the tensor was changed in place."""
    return tensor._version if isinstance(tensor, torch.Tensor) and not tensor.is_inference() else 0


def _matching(sightings: list[Sighting], loss: Tensor) -> Sighting | None:
    return next((one for one in reversed(sightings) if one.loss is loss and one.version == version_of(loss)), None)


def _loss_in(outputs: object) -> Tensor | None:
    return (
        outputs.get("loss")
        if isinstance(outputs, Mapping)
        else outputs[0]
        if type(outputs) is tuple and outputs
        else None
    )


class Observer:
    """Watches calls of one trainer's `compute_loss`. The notes of the latest stay until `forget`."""

    def __init__(self, trainer: Trainer, owners: Owners) -> None:
        self._trainer, self._owners = trainer, owners
        adds = owners.adalora or any(
            name in functions.names(part.forward) for part in owners.scoring for name in ADDED_LOSSES
        )
        self._recorder = Recorder(owners.parts, copies=adds or not owners.library_model)
        self._compiled: bool | None = None
        self.active = False
        self.forget()

    def forget(self) -> None:
        """Let go of the loss's graph and the model's outputs."""
        self.sightings: list[Sighting] = []
        self._inner: list[Sighting] = []
        self._handed_back: Source | None = None
        self._calls: tuple[Call, ...] = ()
        self._unhooked: list[Sighting] = []  # the model's loss, before the user's forward hooks
        self._hooks_changed = self._owners.hooked  # until they are seen to hand that loss on

    def sighting_of(self, loss: Tensor) -> Sighting | None:
        """Where this loss came from, if `compute_loss` returned it as the model or upstream's method gave it."""
        return _matching(self.sightings, loss)

    def run(self, compute_loss: Callable[..., Any], model: Module, /, *args: Any, **kwargs: Any) -> Any:
        """Call the trainer's `compute_loss`, override and all."""
        self.forget()
        with ExitStack() as stack:
            stack.enter_context(self._recorder)
            if not self._owners.library_model and not self._is_compiled(model):
                for part in self._owners.scoring:
                    if part is not self._owners.model and models.computes_upstreams_loss(part):
                        stack.enter_context(_hooked(part, self._left_part))
                # First among the hooks, since an engine's may replace the outputs.
                stack.enter_context(_hooked(models.without_torch_wrappers(model), self._left_own_model, prepend=True))
            if self._owners.hooked and not self._is_compiled(model):
                stack.enter_context(_hooked(self._owners.model, self._before_hooks, prepend=True))
                stack.enter_context(_hooked(self._owners.model, self._after_hooks))
            # A hook on a module that is compiled in place would be traced, and recompiled at every step.
            if self._owners.overridden and getattr(model, "_compiled_call_impl", None) is None:
                stack.enter_context(_hooked(model, self._left_model))
            self.active = True
            try:
                return compute_loss(model, *args, **kwargs)
            finally:
                self.active = False

    def _is_compiled(self, model: Module) -> bool:
        if self._compiled is None:
            self._compiled = any(map(models.is_compiled, model.modules()))
        return self._compiled

    def upstream_loss(self, stock: Callable[..., Any], model: Module, inputs: Any, /, **kwargs: Any) -> Any:
        """Call upstream's `compute_loss`."""
        trainer, labels, smoothed = self._trainer, field(inputs, "labels"), []
        with_outputs, smoother = kwargs.pop("return_outputs", False), trainer.label_smoother
        self._recorder.calls = self._calls = ()

        def smoothing(method: Callable[..., Tensor], /, *args: Any, **options: Any) -> Tensor:
            smoothed.append(options)
            return method(*args, **options)

        with ExitStack() as stack:
            if smoother is not None:
                stack.enter_context(Shadow(trainer, "label_smoother", Proxy(smoother, smoothing)))
            loss, outputs = stock(trainer, model, inputs, return_outputs=True, **kwargs)
        calls = tuple(Call(*call) for call in self._recorder.take()) or self._calls
        if self._owners.loss_func is not None:
            source = None
        elif smoothed:
            own = not functions.is_upstream(type(functions.bare(smoother)).__call__)
            source = None if own else Source(None, labels, (), smoothing=smoothed[0])
        else:
            source = self._source(labels, calls, outputs)
        self.sightings.append(Sighting(loss, version_of(loss), source, kwargs.get(COUNT), True, calls))
        return (loss, outputs) if with_outputs else loss

    def _source(self, labels: Tensor | None, calls: tuple[Call, ...], outputs: object) -> Source | None:
        if self._hooks_changed:
            return None
        if self._owners.library_model:
            return Source(self._owners.model, labels, calls, outputs)
        return self._handed_back

    def _before_hooks(self, module: Module, args: object, kwargs: object, outputs: object) -> None:
        loss = _loss_in(outputs)
        self._unhooked = [Sighting(loss, version_of(loss), None)]

    def _after_hooks(self, module: Module, args: object, kwargs: object, outputs: object) -> None:
        self._hooks_changed = _matching(self._unhooked, _loss_in(outputs)) is None

    def _left_model(self, module: Module, args: object, kwargs: dict[str, Any], outputs: object) -> None:
        loss, self._calls = _loss_in(outputs), tuple(Call(*call) for call in self._recorder.take())
        source = self._source(field(kwargs, "labels"), self._calls, outputs)
        self.sightings.append(Sighting(loss, version_of(loss), source, kwargs.get(COUNT), calls=self._calls))

    def _left_part(self, module: Module, args: object, kwargs: dict[str, Any], outputs: object) -> None:
        within = set(map(id, module.modules())) | {id(None)}  # Liger's loss has no model
        calls = tuple(Call(*call) for call in self._recorder.calls if id(call[1]) in within)
        loss = _loss_in(outputs)
        self._inner.append(Sighting(loss, version_of(loss), Source(module, field(kwargs, "labels"), calls, outputs)))

    def _left_own_model(self, module: Module, args: object, kwargs: object, outputs: object) -> None:
        calls = [Call(*call) for call in self._recorder.calls]
        direct = [Sighting(call.handed, 0, Source(None, call.labels, (call,))) for call in calls]
        found = _matching(direct + self._inner, _loss_in(outputs))
        self._handed_back, self._inner = found.source if found else None, []


@contextmanager
def _hooked(model: Module, hook: Callable[..., None], prepend: bool = False) -> Iterator[None]:
    """A forward hook that a copy of the model does not get, should the user's code make one."""

    def state() -> dict[str, Any]:
        kept = dict(earlier())
        kept.pop("__getstate__", None)
        for name in ("_forward_hooks", "_forward_hooks_with_kwargs"):
            kept[name] = OrderedDict((key, value) for key, value in kept[name].items() if key != handle.id)
        return kept

    earlier = vars(model).get("__getstate__") or partial(getattr(type(model), "__getstate__", vars), model)
    handle = model.register_forward_hook(hook, with_kwargs=True, prepend=prepend)
    with handle, Shadow(model, "__getstate__", state):
        yield
