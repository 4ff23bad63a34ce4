"""Lets PEFT add, select, weight and merge adapters whose files brought copies of the base model's layers."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from compatfix.core.calls import Call
from compatfix.core.protocols import Module
from compatfix.fixes.models.adapter_omissions import base, modules_to_save, sharing
from compatfix.fixes.models.adapter_omissions.base import warn_of_the_base

_adapting: ContextVar[Module | None] = ContextVar("adapting", default=None)


def adapt(stock: Callable[..., None], adapted: Module, /, model: Module, *args: Any, **kwargs: Any) -> None:
    """Wraps the `__init__` of a PeftModel or a tuner."""
    if _adapting.get() is model:  # a PeftModel makes its tuner
        return stock(adapted, model, *args, **kwargs)
    base.before_adapter(model)
    token = _adapting.set(model)
    try:
        stock(adapted, model, *args, **kwargs)
    finally:
        _adapting.reset(token)
    return base.after_adapter(model, adapted.peft_config)


def follow_adapter(call: Call) -> None:
    """After `load_adapter` and `set_adapter`."""
    modules_to_save.follow_active_adapter(call.instance)
    modules_to_save.freeze(call.instance)


def make_room(call: Call) -> None:
    """Before `inject_adapter`."""
    warn_of_the_base(sharing.make_room(call.instance, call["model"], call["adapter_name"]))


def select(
    stock: Callable[..., Any], model: Module, /, adapter_name: str | list[str], *args: Any, **kwargs: Any
) -> Any:
    """Wraps each `set_adapter`. Some refuse several names, or a name without a copy, once a layer has copies."""
    adapters = [adapter_name] if isinstance(adapter_name, str) else adapter_name
    with sharing.without_copies(layers := sharing.copied(model, adapters)):
        result = stock(model, adapter_name, *args, **kwargs)
    if layers:
        for layer in layers:
            layer.use(layer.choice(adapters), *args, **kwargs)
        modules_to_save.freeze(model)
        warn_of_the_base([layer.path for layer in layers if layer.is_disputed(adapters)])
    return result


def check(stock: Callable[..., Any], tuner: Module, /, adapters: list[str], *args: Any, **kwargs: Any) -> Any:
    """PEFT refuses to weight adapters that copy the same layer."""
    with sharing.without_copies(sharing.copied(tuner, adapters)):
        return stock(tuner, adapters, *args, **kwargs)


def weight(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """PEFT gives the new adapter the first one's `modules_to_save`, as copies of the base's layers."""
    call = Call(stock, args, kwargs)
    tuner, adapters, name = call.instance, call["adapters"], call["adapter_name"]
    layers = [] if name in tuner.peft_config else sharing.copied(tuner, adapters)
    result = call.run()
    for layer in layers:
        copies, chosen = layer.wrapper.modules_to_save, layer.choice(adapters)
        if chosen in layer.added and name in copies:
            copies[name].load_state_dict(copies[chosen].state_dict())
    warn_of_the_base([layer.path for layer in layers if layer.is_disputed(adapters)])
    return result


def unload(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """PEFT refuses to merge two adapters' copies, or before 0.18 keeps the last one that was active."""
    tuner = (call := Call(stock, args, kwargs)).instance
    adapters = (call["adapter_names"] or tuner.active_adapters) if call.named().get("merge", True) else []
    layers = sharing.copied(tuner, adapters) if len(tuner.peft_config) > 1 else []
    warn_of_the_base([layer.path for layer in layers if layer.is_disputed(adapters)])
    try:
        for layer in layers:
            chosen = layer.choice(adapters)
            layer.put(layer.wrapper.modules_to_save[chosen] if chosen else layer.wrapper.original_module)
        return call.run()
    except Exception:
        for layer in layers:
            layer.put(layer.wrapper)
        raise
