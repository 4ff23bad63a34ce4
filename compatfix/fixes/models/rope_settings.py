"""transformers 5 keeps the rotary base inside `rope_parameters`. `rope_scaling` is another name for that whole dict,
so setting it drops the base, and `rope_theta` is an attribute that nothing reads.

A config with a `rope_theta` field of its own keeps it.
"""

from __future__ import annotations

import copy
from typing import Any

from compatfix.core import functions, messages
from compatfix.core.fix import Fix, Hook, source
from compatfix.core.guard import fail_safe
from compatfix.core.patching import Patcher
from compatfix.core.versions import Span

_ID = "rope-settings"
_NOT_SCALING = ("rope_theta", "partial_rotary_factor")
_TRACER = 54321.0
Parameters = dict[str, Any]


def _parameters(config: Any) -> Parameters | None:
    """The finished `rope_parameters` of a config that has no `rope_theta` of its own."""
    parameters = vars(config).get("rope_parameters")
    if not isinstance(parameters, dict) or hasattr(type(config), "rope_theta"):
        return None
    layers = [weight for weight in parameters.values() if isinstance(weight, dict)] or [parameters]
    if not all(layer.get("rope_theta") for layer in layers):
        return None
    return None if "rope_theta" in functions.signature(type(config).__init__).parameters else parameters


def _governed(config: Any, name: str) -> list[str]:
    """The layer types that this old setting is for, "" being all. The config's own conversion of old files tells."""
    twin = copy.copy(config)
    vars(twin)["rope_parameters"] = None
    scaling = {"rope_type": "linear", "factor": _TRACER}
    twin.convert_rope_params_to_dict(**{name: _TRACER if name == "rope_theta" else scaling})
    converted = twin.rope_parameters or {}
    return [
        kind for kind, one in {"": converted, **converted}.items() if isinstance(one, dict) and _TRACER in one.values()
    ]


def _changed(old: Parameters, name: str, value: Any) -> Parameters:
    if name == "rope_theta":
        return {**old, name: value}
    kept = {key: old[key] for key in _NOT_SCALING if key in old}
    return {**kept, "rope_type": (value or {}).get("type", "default"), **(value or {})}


def _assigned(config: Any, name: str, value: Any) -> Parameters | None:
    """What `rope_parameters` is after this assignment, or None if it is to be left to upstream."""
    old = _parameters(config)
    if old is None:
        return None
    if name == "rope_theta":
        meant = isinstance(value, (int, float))
    elif value is None:  # remote code tests `config.rope_scaling is None`
        meant = not getattr(config, "auto_map", None)
    else:  # with a base, or by layer type, it is already what transformers 5 expects
        meant = isinstance(value, dict) and "rope_theta" not in value and not set(value) & set(_nested(old))
    kinds = _governed(config, name) if meant else []
    if "" in kinds and not _nested(old):
        return _changed(old, name, value)
    changed = {kind: _changed(old[kind], name, value) for kind in kinds if kind in old}
    if meant and value and not changed and name == "rope_scaling":
        messages.say_once("rope_scaling does not say which layers it is for. Set config.rope_parameters instead.")
    return {**old, **changed} if changed else None


def _nested(parameters: Parameters) -> list[str]:
    return [kind for kind, one in parameters.items() if isinstance(one, dict)]


def _bases(parameters: Parameters | None) -> dict[str, Any]:
    layers = {kind: parameters[kind] for kind in _nested(parameters)} if parameters else {}
    return {kind: one.get("rope_theta") for kind, one in (layers or {"": parameters or {}}).items()}


def _from_dict(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A keyword of `from_pretrained` is only assigned if the config has such an attribute."""
    result = stock(*args, **kwargs)
    if "rope_theta" in kwargs and not kwargs.get("rope_parameters"):
        config, unused = result if isinstance(result, tuple) else (result, {})
        if _assigned(config, "rope_theta", kwargs["rope_theta"]):
            config.rope_theta = kwargs["rope_theta"]
            unused.pop("rope_theta", None)
    return result


def _patch(patcher: Patcher, configuration: Any) -> None:
    # Each config class holds on to the `__setattr__` that its parent had at import, but all end in this mixin's.
    mixin = configuration.RotaryEmbeddingConfigMixin

    def __setattr__(config: Any, name: str, value: Any) -> None:
        new = None
        if name in ("rope_theta", "rope_scaling") and patcher.on:
            with fail_safe(_ID):
                new = _assigned(config, name, value)
        super(mixin, config).__setattr__(name, value)
        if new is not None and _bases(config.rope_parameters) != _bases(new):
            config.rope_parameters = new
            messages.acted(_ID)

    patcher.set(mixin, "__setattr__", __setattr__)
    patcher.wrap(configuration.PreTrainedConfig, "from_dict", _from_dict)


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="Setting rope_scaling resets rope_theta, and setting rope_theta does nothing.",
    symptom='No message is printed and the model has another rope_theta, or "TypeError: unsupported operand type(s) '
    "for ** or pow(): 'NoneType' and 'Tensor'\".",
    errors=["for ** or pow(): NoneType and Tensor"],
    remedy="Each of the two changes its own part of rope_parameters, as an attribute or a keyword of from_pretrained.",
    upstream=source("transformers", "5.0.0", "configuration_utils.py"),
    affects=({"transformers": Span("5.0.0")},),
    bites_if=[["rope-changed"]],
    hooks=(Hook("transformers.configuration_utils", _patch),),
    changes_numbers=True,
    only_if="you set rope_scaling or rope_theta on a config that is already made or saved",
)
