"""The attributes that every config had in transformers 4, for a config or a model that was written then.

A default is put on the one config object, and is left out of its saved file for as long as it keeps its value.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

from compatfix.legacy.models import evidence
from compatfix.runtime import messages
from compatfix.runtime.guard import fail_safe
from compatfix.runtime.patching import Patcher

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
_SUPPLIED = "_supplied_defaults"  # on a config that is treated as in transformers 4
_DROPPED = "_dropped_settings"  # on a config that may yet turn out to be


def is_treated_as_before(config: Any) -> bool:
    """Whether the config, or a model that was given it, has shown that it was written for transformers 4."""
    return _SUPPLIED in vars(config)


def keep(config: Any, name: str) -> None:
    """Have an attribute saved with the config, even if it is a default that compatfix supplied."""
    if _SUPPLIED in vars(config):
        vars(config)[_SUPPLIED] = {one: value for one, value in vars(config)[_SUPPLIED].items() if one != name}


def _without_supplied(values: dict[str, Any]) -> dict[str, Any]:
    values.pop(_DROPPED, None)
    for name, default in values.pop(_SUPPLIED, {}).items():
        if name in values and type(values[name]) is type(default) and values[name] == default:
            del values[name]
    return values


def _supply(config: Any, defaults: Mapping[str, object]) -> None:
    values = vars(config)
    values.update({name: one for name, one in values.pop(_DROPPED, {}).items() if not hasattr(config, name)})
    missing = {name: value for name, value in defaults.items() if not _has(config, name)}
    values[_SUPPLIED] = {**values.get(_SUPPLIED, {}), **missing}
    values.update(copy.deepcopy(missing))


def _has(config: Any, name: str) -> bool:
    return name in vars(config) or name in config.attribute_map or hasattr(type(config), name)


def _takes_rope_scaling(cls: type) -> bool:
    named = evidence.parameters(cls, "__init__")
    return "rope_scaling" in named and "rope_parameters" not in named


def _made(stock: Callable[..., None], config: Any, /, *args: Any, **kwargs: Any) -> None:
    """Wraps the base class's initialization, which drops the settings for generation."""
    stock(config, *args, **kwargs)
    if evidence.is_foreign(type(config)):
        with fail_safe(FIX_ID):
            _note_keywords(config, kwargs)


def _note_keywords(config: Any, keywords: dict[str, Any]) -> None:
    from transformers import GenerationConfig

    dropped = GenerationConfig._get_default_generation_params().keys() & keywords.keys() - vars(config).keys()
    if dropped:
        vars(config)[_DROPPED] = {name: keywords[name] for name in dropped}
    # In transformers 4 a config handed these to the base class. Now it assigns them itself.
    handed_on = evidence.parameters(type(config), "__init__") & keywords.keys()
    if handed_on & GENERATION_DEFAULTS.keys():
        _supply(config, DEFAULTS | GENERATION_DEFAULTS)
    elif handed_on & {*_TOKENS, "tie_word_embeddings"} or _takes_rope_scaling(type(config)):
        _supply(config, DEFAULTS)


def _model_made(stock: Callable[..., None], model: Any, /, *args: Any, **kwargs: Any) -> None:
    config = args[0] if args else kwargs.get("config")
    with fail_safe(FIX_ID):
        if evidence.is_written_for_4(type(model)) and hasattr(config, "attribute_map"):
            _adopt(config, type(model))
    stock(model, *args, **kwargs)


def _adopt(config: Any, model_class: type) -> None:
    defaults = dict(DEFAULTS)
    if evidence.is_too_old_for_5(model_class):
        defaults["tie_word_embeddings"] = True
        defaults |= GENERATION_DEFAULTS if evidence.is_foreign(type(config)) else {}
    parameters = vars(config).get("rope_parameters")
    if isinstance(parameters, dict):
        defaults |= {name: parameters[name] for name in _BASE if name in parameters}
    _supply(config, defaults)
    messages.acted(FIX_ID)
    for part in list(vars(config).values()):
        if hasattr(part, "attribute_map") and not type(part).__module__.startswith("transformers.models."):
            _adopt(part, model_class)


def _scaling(stock: Callable[[Any], Any], config: Any) -> Any:
    """`rope_scaling` is now another name for `rope_parameters`, which is a dict even without any scaling."""
    values = config.__dict__
    if values.get("rope_scaling") is not None:
        return values["rope_scaling"]
    parameters = stock(config)
    if (_SUPPLIED in values or "rope_scaling" in values) and isinstance(parameters, dict):
        kind = parameters.get("rope_type", parameters.get("type", "default"))
        if kind == "default" and parameters.keys() <= {"rope_type", *_BASE}:
            return None
    return parameters


def _set_scaling(stock: Callable[[Any, Any], None], config: Any, value: Any) -> None:
    """Upstream adds keys to the dict that it is given, and such a class often checks that there are no others."""
    if _takes_rope_scaling(type(config)):
        vars(config)["rope_scaling"], value = value, copy.deepcopy(value)
    stock(config, value)


def _serialized(stock: Callable[..., None], config: Any, values: dict[str, Any]) -> None:
    """A class that keeps its own `rope_scaling` is saved with that spelling alone, which every release reads."""
    _without_supplied(values)
    scaling, parameters = values.get("rope_scaling"), values.get("rope_parameters") or {}
    is_derived = scaling and parameters and all(parameters.get(key) == value for key, value in scaling.items())
    if is_derived and _takes_rope_scaling(type(config)):
        values.update({name: parameters[name] for name in _BASE if name in parameters and name not in values})
        del values["rope_parameters"]
    stock(config, values)


def _refused(stock: Callable[[Any], dict[str, Any]], config: Any) -> dict[str, Any]:
    """Upstream refuses to save a config with settings for generation, and to generate with one."""
    return {} if is_treated_as_before(config) and evidence.is_foreign(type(config)) else stock(config)


def install(patcher: Patcher, configuration: Any) -> None:
    """Patch the base class of configs."""
    base = configuration.PreTrainedConfig
    patcher.wrap(base, "__post_init__" if "__post_init__" in vars(base) else "__init__", _made)
    patcher.wrap(base, "_remove_keys_not_serialized", _serialized)
    patcher.wrap(base, "_get_generation_parameters", _refused)
    stock = vars(base)["rope_scaling"]
    getter, setter = patcher.switched(stock.fget, _scaling, traced=True), patcher.switched(stock.fset, _set_scaling)
    patcher.set(base, "rope_scaling", property(getter, setter))


def install_on_models(patcher: Patcher, modeling: Any) -> None:
    """A model's class is evidence for the config that it is given."""
    patcher.wrap(modeling.PreTrainedModel, "__init__", _model_made, takes=("config",))
