"""Callbacks were given `tokenizer`, which 4.46 renamed to `processing_class`."""

from __future__ import annotations

import inspect
from typing import Any

from compatfix.core import functions, messages
from compatfix.core.calls import RAISES
from compatfix.core.fix import OLD_CODE, Fix, Hook
from compatfix.core.patching import Patcher
from compatfix.core.versions import Span
from compatfix.legacy.overrides import when_used

_OLD, _NEW = "tokenizer", "processing_class"


def _asks_for(function: Any, name: str) -> bool:
    """Whether the function has this parameter, or looks the name up in its `**kwargs`."""
    body = function.__code__
    arguments = inspect.getargs(body)
    return name in arguments.args or bool(arguments.varkw and name in body.co_consts)


def _old_method(callback: Any, event: str) -> str | None:
    """The name of the callback's method for this event, or of a parent's, if it knows only the old keyword."""
    for owner in type(callback).__mro__:
        function = functions.innermost(vars(owner).get(event))
        if (
            function
            and not functions.is_upstream(function)
            and _asks_for(function, _OLD)
            and not _asks_for(function, _NEW)
        ):
            return f"{owner.__name__}.{event}"
    return None


def _call_event(stock: Any, handler: Any, /, event: str, *args: Any, **kwargs: Any) -> Any:
    old = [name for callback in handler.callbacks if (name := _old_method(callback, event))]
    methods = (getattr(callback, event) for callback in handler.callbacks)
    # Upstream gives all callbacks the same keywords, so each must be able to take this one.
    if old and _OLD not in kwargs and all(map(functions.takes_any_keyword, methods)):
        kwargs[_OLD] = handler.processing_class
        messages.helped(FIX.id, RAISES)
        for name in old:
            messages.say_once(f"{name} asks for `{_OLD}`, which transformers 4.46 renamed. New code uses `{_NEW}`.")
    return stock(handler, event, *args, **kwargs)


def _patch(patcher: Patcher, trainer_module: Any) -> None:
    handler_class = trainer_module.CallbackHandler
    events = [name for name in vars(trainer_module.TrainerCallback) if name.startswith("on_")]
    wrapped = False

    def adapt(handler: Any) -> None:
        """Events are wrapped only once an old callback shows up, so that other runs' steps cost nothing more."""
        nonlocal wrapped
        if not wrapped and any(
            _old_method(one, event) for one in getattr(handler, "callbacks", ()) for event in events
        ):
            wrapped = True
            patcher.wrap(handler_class, "call_event", _call_event)

    def add_callback(stock: Any, handler: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = stock(handler, *args, **kwargs)
        adapt(handler)
        return result

    patcher.wrap(handler_class, "add_callback", add_callback)
    when_used(patcher, trainer_module.Trainer, lambda trainer: adapt(getattr(trainer, "callback_handler", None)))


FIX = Fix(
    id="old-callback-arguments",
    severity="crash",
    summary="A TrainerCallback no longer receives the tokenizer argument.",
    symptom="\"KeyError: 'tokenizer'\" or \"missing 1 required positional argument: 'tokenizer'\" in a callback, or "
    "a tokenizer that is None there.",
    errors=["KeyError: tokenizer", "missing 1 required positional argument: tokenizer"],
    remedy="A callback that uses tokenizer receives it as well as processing_class.",
    upstream="https://github.com/huggingface/trl/issues/2264",
    affects=({"transformers": Span("4.46.0")},),
    bites_if=[["old-code"]],
    hooks=(Hook("transformers.trainer", _patch),),
    kind=OLD_CODE,
)
