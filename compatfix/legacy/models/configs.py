"""The attributes that every config had in transformers 4, for a config or a model that was written then.

A config does not gain them. They are answered only where reading one would raise, so `hasattr` and `getattr` are as
they are unpatched.
"""

from __future__ import annotations

import copy
import sys
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from compatfix.core import functions, introspection, messages
from compatfix.core.calls import Call
from compatfix.core.guard import fail_safe
from compatfix.core.patching import Patcher
from compatfix.legacy.models import evidence

FIX_ID = "old-config-attributes"

_TOKENS = ("pad_token_id", "bos_token_id", "eos_token_id", "sep_token_id", "decoder_start_token_id")
DEFAULTS: dict[str, object] = {
    **dict.fromkeys((*_TOKENS, "cross_attention_hidden_size", "finetuning_task", "task_specific_params", "prefix")),
    **dict.fromkeys(("is_decoder", "add_cross_attention", "tie_encoder_decoder", "torchscript", "use_bfloat16"), False),
    "pruned_heads": {},
}
# `temperature`, `top_k` and `top_p` are left out: models use these names for settings of their own.
GENERATION_DEFAULTS: dict[str, object] = {
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "bad_words_ids")),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens")),
    **dict.fromkeys(("do_sample", "early_stopping", "output_scores", "return_dict_in_generate"), False),
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences"), 1),
    **{"min_length": 0, "no_repeat_ngram_size": 0, "length_penalty": 1.0, "repetition_penalty": 1.0, "max_length": 20},
}
_BASE = ("rope_theta", "partial_rotary_factor")  # the part of `rope_parameters` that is not scaling
_DROPPED = "_dropped_settings"  # on a user's config: the settings for generation that upstream took from its keywords
_NAMES = frozenset(
    (
        *DEFAULTS,
        *GENERATION_DEFAULTS,
        *_BASE,
        "tie_word_embeddings",
    )
)

_of_old_models: set[int] = set()  # the ids of the configs that a model of transformers 4 was given


def _earlier_values(config: Any) -> dict[str, Any]:
    """Upstream's own classes have lost the saved settings for generation, so a default would be wrong there."""
    parameters = vars(config).get("rope_parameters")
    values = {name: parameters[name] for name in _BASE if isinstance(parameters, dict) and name in parameters}
    if evidence.is_foreign(type(config)):
        values |= {"tie_word_embeddings": True, **GENERATION_DEFAULTS, **vars(config).get(_DROPPED, {})}
    return {**DEFAULTS, **values}


def _is_compiling() -> bool:
    dynamo = sys.modules.get("torch._dynamo")
    return dynamo is not None and bool(dynamo.is_compiling())


@functions.compile_time
def _note_answer() -> None:
    messages.acted(FIX_ID)


def _read(config: Any, name: str) -> Any:
    """The base class's `__getattr__`. torch.compile cannot trace a look at the caller, so there it needs proof."""
    is_known = name in _NAMES or name in vars(config).get(_DROPPED, ())
    if is_known and (id(config) in _of_old_models if _is_compiling() else introspection.would_raise()):
        with nullcontext() if _is_compiling() else fail_safe(FIX_ID):
            if name in vars(config).get(_DROPPED, ()):  # the code uses it, so it is saved again
                vars(config)[name] = vars(config)[_DROPPED][name]
            if name in (values := _earlier_values(config)):
                _note_answer()
                return copy.deepcopy(values[name])
    raise AttributeError(f"{type(config).__name__!r} object has no attribute {name!r}")


def _takes_rope_scaling(cls: type) -> bool:
    named = evidence.parameters(cls, "__init__")
    return "rope_scaling" in named and "rope_parameters" not in named


def _made(stock: Callable[..., None], config: Any, /, *args: Any, **kwargs: Any) -> None:
    """Wraps the base class's initialization, which drops the settings for generation."""
    stock(config, *args, **kwargs)
    if evidence.is_foreign(type(config)):
        _note_keywords(config, kwargs)


def _note_keywords(config: Any, keywords: dict[str, Any]) -> None:
    from transformers import GenerationConfig

    dropped = GenerationConfig._get_default_generation_params().keys() & keywords.keys() - vars(config).keys()
    if dropped:
        vars(config)[_DROPPED] = {name: keywords[name] for name in dropped}
        # The class declares these itself, and counts on the base class to assign them.
        vars(config).update({name: keywords[name] for name in dropped & evidence.parameters(type(config), "__init__")})


def note_model(call: Call) -> None:
    """Before a model's `__init__`. Its class is evidence for the config that it is given."""
    if evidence.is_foreign(cls := type(call.instance)) and evidence.is_proved_old(cls, call["config"]):
        _adopt(call["config"])


def _adopt(config: Any) -> None:
    if hasattr(config, "attribute_map") and id(config) not in _of_old_models:
        _of_old_models.add(id(config))
        weakref.finalize(config, _of_old_models.discard, id(config))
        for name, value in vars(config).get(_DROPPED, {}).items():
            vars(config).setdefault(name, value)
        for part in list(vars(config).values()):
            _adopt(part)


def _scaling(stock: Callable[[Any], Any], config: Any) -> Any:
    """`rope_scaling` is now another name for `rope_parameters`, which is a dict even without any scaling."""
    values = config.__dict__
    if values.get("rope_scaling") is not None:
        return values["rope_scaling"]
    parameters = stock(config)
    if ("rope_scaling" in values or id(config) in _of_old_models) and isinstance(parameters, dict):
        kind = parameters.get("rope_type", parameters.get("type", "default"))
        if kind == "default" and parameters.keys() <= {"rope_type", *_BASE}:
            return None
    return parameters


def _set_scaling(stock: Callable[[Any, Any], None], config: Any, value: Any) -> None:
    """Upstream adds keys to the dict that it is given, and such a class often checks that there are no others."""
    if _takes_rope_scaling(type(config)):
        vars(config)["rope_scaling"], value = value, copy.deepcopy(value)
    stock(config, value)


def _serialized(stock: Callable[..., None], config: Any, /, d: dict[str, Any]) -> None:
    """A class that keeps its own `rope_scaling` is saved with that spelling alone, which every release reads."""
    (values := d).pop(_DROPPED, None)  # `d` is upstream's name
    scaling, parameters = values.get("rope_scaling"), values.get("rope_parameters") or {}
    is_derived = scaling and parameters and all(parameters.get(key) == value for key, value in scaling.items())
    if is_derived and _takes_rope_scaling(type(config)):
        values.update({name: parameters[name] for name in _BASE if name in parameters and name not in values})
        del values["rope_parameters"]
    stock(config, values)


def _refused(stock: Callable[[Any], dict[str, Any]], config: Any) -> dict[str, Any]:
    """Upstream refuses to save a config with settings for generation, and to generate with one."""
    refused = stock(config)
    if refused and evidence.is_foreign(type(config)):
        own = {*vars(config).get(_DROPPED, ()), *evidence.parameters(type(config), "__init__")}
        return {name: value for name, value in refused.items() if name not in own and id(config) not in _of_old_models}
    return refused


def install(patcher: Patcher, configuration: Any) -> None:
    """Patch the base class of configs."""
    base = configuration.PreTrainedConfig
    patcher.wrap(base, "__post_init__" if "__post_init__" in vars(base) else "__init__", _made)
    patcher.wrap(base, "_remove_keys_not_serialized", _serialized)
    patcher.wrap(base, "_get_generation_parameters", _refused)
    patcher.set(base, "__getattr__", _read)
    stock = vars(base)["rope_scaling"]
    getter, setter = patcher.switched(stock.fget, _scaling, traced=True), patcher.switched(stock.fset, _set_scaling)
    patcher.set(base, "rope_scaling", property(getter, setter))
