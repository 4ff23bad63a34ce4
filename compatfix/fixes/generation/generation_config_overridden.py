"""From 4.50 `generate` takes the model's value for each setting of a GenerationConfig that equals the global default.

Such a config does not know which of its settings were given, so they are noted here.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from compatfix.core import gate
from compatfix.core.calls import CONTRADICTS, Call, Edit
from compatfix.core.fix import Fix, Hook
from compatfix.core.patching import Patcher
from compatfix.core.versions import Span

_ID = "generation-config-overridden"
_CONFIG = "transformers.generation.configuration_utils"
_given: dict[int, set[str]] = {}  # by the id of each config. Nothing is kept on it, since that would be saved


def _names(config: object) -> set[str]:
    if id(config) not in _given:
        weakref.finalize(config, _given.pop, id(config), None)
    return _given.setdefault(id(config), set())


def _keep_given(call: Call) -> Edit | None:
    config, own = call["generation_config"], call.instance.generation_config
    if config is None or call["use_model_defaults"] is not None or not Span("4.50.0").covers(own.transformers_version):
        return None
    defaults = vars(sys.modules[_CONFIG].GenerationConfig())
    values = {
        name: getattr(config, name) for name in _given.get(id(config), set()) & defaults.keys() - call.kwargs.keys()
    }
    lost = {
        name: value
        for name, value in values.items()
        if value is not None and value == defaults[name] != getattr(own, name, value)
    }
    lost = {name: value for name, value in lost.items() if not name.startswith(("_", "transformers_"))}
    if not lost:
        return None
    was = f"the model's defaults would have replaced {', '.join(sorted(lost))} of the GenerationConfig that was passed"
    return Edit(CONTRADICTS, was, "it is now used as given", {**lost, "use_model_defaults": True})


def _patch(patcher: Patcher, module: ModuleType) -> None:
    def init(stock: Callable[..., None], config: object, /, *args: Any, **kwargs: Any) -> None:
        stock(config, *args, **kwargs)
        _names(config).intersection_update(kwargs)

    def assign(stock: Callable[..., None], config: object, /, name: str, value: object) -> None:
        stock(config, name, value)
        _names(config).add(name)

    def derive(stock: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        _names(config := stock(*args, **kwargs)).clear()  # a model's config has a value for each setting
        return config

    patcher.wrap(module.GenerationConfig, "from_model_config", derive)
    patcher.wrap(module.GenerationConfig, "__init__", init)
    patcher.wrap(module.GenerationConfig, "__setattr__", assign)


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="The model's generation defaults override a GenerationConfig that you pass.",
    symptom=(
        "Greedy search samples, or all of GRPO's rollouts are equal. A warning says \"`generation_config` default "
        'values have been modified".'
    ),
    remedy="Each setting that you gave holds, and the model's defaults fill in the rest, as from 5.0.",
    upstream="https://github.com/huggingface/trl/issues/5783",
    affects=({"transformers": Span("4.50.0", "5.0.0")},),
    hooks=(
        Hook(_CONFIG, _patch),
        gate.before(
            "transformers.generation.utils:GenerationMixin._prepare_generation_config",
            _keep_given,
            takes=("use_model_defaults",),
        ),
    ),
    changes_numbers=True,
    errors=["default values have been modified to match model-specific defaults"],
    only_if="you pass a GenerationConfig with a value such as do_sample=False or temperature=1.0, as GRPO does",
    bites_if=[["grpo"]],
)
