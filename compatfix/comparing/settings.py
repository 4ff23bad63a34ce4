"""What may explain a run's numbers: numbers and truth values, and words under the names below."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from compatfix.core import functions, models
from compatfix.training.runs.loop import Loop, innermost

_LIBRARIES = ("transformers", "trl", "peft", "accelerate", "torch", "sentence_transformers", "bitsandbytes")
_WORDS = {
    *("optim", "lr_scheduler_type", "train_sampling_strategy", "loss_type", "packing_strategy", "truncation_mode"),
    *("model_type", "hidden_act", "activation", "activation_function", "problem_type", "position_embedding_type"),
    *("rope_type", "_attn_implementation", "bias", "peft_type", "padding_side", "truncation_side", "scale_rewards"),
}
_MODULES = ("target_modules", "modules_to_save")
_NESTED = ("rope_parameters", "rope_scaling", "lr_scheduler_kwargs", "gradient_checkpointing_kwargs")
_OF_TOKENIZER = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "unk_token_id", "mask_token_id", "padding_side"),
    *("truncation_side", "add_bos_token", "add_eos_token", "add_prefix_space", "model_max_length"),
)
# Transformers 4 takes these from a config's **kwargs.
_OF_EVERY_CONFIG = ("bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings", "problem_type", "is_decoder")
_OF_ROPE = ("rope_type", "rope_theta", "factor", "partial_rotary_factor", "original_max_position_embeddings")
_OF_OPTIMIZER = (
    *("class", "lr", "betas", "eps", "weight_decay", "momentum", "dampening", "nesterov", "amsgrad", "maximize"),
    *("alpha", "centered", "relative_step", "scale_parameter", "warmup_init", "clip_threshold", "decay_rate"),
)
_OF_THE_RUN = (  # not the seed, which orders the data and draws the noise of private training
    *("dtype", "mixed_precision", "device", "tf32", "ranks", "gradient_accumulation_steps", "batch_size"),
    "trainable_values",
)
_MOST = 160  # entries of one kind


def of(loop: Loop) -> dict[str, Any]:
    """By kind, each a flat table. `defaults` has those of the arguments that are not at theirs."""
    import torch

    model, accelerator, optimizer = models.unwrap(loop.model), loop.accelerator, innermost(loop.optimizer)
    arguments, defaults = _arguments(loop.arguments)
    config, adapters = getattr(model, "config", None), getattr(loop.model, "peft_config", None)
    tokenizer, collator = loop.tokenizer, loop.collator
    group = {**optimizer.param_groups[0]}
    group.pop("initial_lr", None)
    group["lr"] = list(dict.fromkeys(one.get("initial_lr", one.get("lr")) for one in optimizer.param_groups))[:8]
    group["weight_decay"] = max(one.get("weight_decay") or 0 for one in optimizer.param_groups)
    return {
        "arguments": arguments,
        "defaults": defaults,
        "config": of_config(config),
        "adapter": _table(_members(next(iter(adapters.values()), None))) if isinstance(adapters, dict) else {},
        "optimizer": {"class": _library_class(optimizer), **_table(group)},
        "tokenizer": {} if tokenizer is None else _tokenizer(tokenizer),
        "collator": {
            "class": _library_class(collator),
            **(_table(_members(collator)) if _is_librarys(collator) else {}),
        },
        "run": {
            "dtype": dtype_of(loop.model),
            "mixed_precision": str(accelerator.mixed_precision),
            "device": accelerator.device.type,
            "tf32": accelerator.device.type == "cuda" and torch.backends.cuda.matmul.allow_tf32,
            "ranks": accelerator.num_processes,
            "gradient_accumulation_steps": loop.accumulation,
            "batch_size": _plain("", getattr(loop.loader, "total_batch_size", None)),
            "trainable_values": sum(one.numel() for one in loop.model.parameters() if one.requires_grad),
            "seed": seed(),
        },
    }


def dtype_of(model: Any) -> str:
    """That of most of its values."""
    sizes = Counter[str]()
    for weight in model.parameters():
        sizes[str(weight.dtype)] += weight.numel()
    return max(sizes, key=sizes.__getitem__, default="").removeprefix("torch.")


def is_coarse(model: Any) -> bool:
    """Whether it now computes in less than float32, whatever its dtype: under autocast, or with TF32."""
    import torch

    with_tf32 = next(model.parameters()).is_cuda and torch.backends.cuda.matmul.allow_tf32
    return bool(with_tf32 or torch.is_autocast_enabled() or torch.is_autocast_cpu_enabled())


def seed() -> int | None:
    """None if the program has set none: torch then takes a larger one."""
    import torch

    return torch.initial_seed() if torch.initial_seed() < 2**32 else None


def of_config(config: Any) -> dict[str, Any]:
    """A model's."""
    return _table({**_members(config), "_attn_implementation": getattr(config, "_attn_implementation", None)})


def of_tokenizer(tokenizer: Any) -> dict[str, Any]:
    """Its special tokens and options."""
    return _table({name: getattr(tokenizer, name, None) for name in _OF_TOKENIZER})


def library_keys(loop: Loop) -> dict[str, set[str]]:
    """For each kind that can hold keys of the user's own, those that a library's class defines."""
    config, adapters = getattr(models.unwrap(loop.model), "config", None), getattr(loop.model, "peft_config", None)
    config_keys = _defined(config) | {f"{table}.{name}" for table in _NESTED[:2] for name in _OF_ROPE}
    for table in ("text_config", "vision_config"):
        config_keys |= {f"{table}.{name}" for name in _defined(getattr(config, table, None))}
    return {
        "config": config_keys | {"_attn_implementation", *_OF_EVERY_CONFIG},
        "adapter": _defined(next(iter(adapters.values()), None)) if isinstance(adapters, dict) else set(),
        "collator": _defined(loop.collator) | {"class"},
        "optimizer": set(_OF_OPTIMIZER),
        "run": set(_OF_THE_RUN),
    }


def _defined(thing: object) -> set[str]:
    classes = [parent for parent in type(thing).__mro__ if _is_librarys(parent)]
    fields = (name for cls in classes for name in vars(cls).get("__dataclass_fields__", ()))
    makers = (vars(cls)["__init__"] for cls in classes if "__init__" in vars(cls))
    return {*fields, *(name for maker in makers for name in functions.parameters(maker))}


def _is_librarys(thing: object) -> bool:
    return (thing if isinstance(thing, type) else type(thing)).__module__.partition(".")[0] in _LIBRARIES


def _library_class(thing: object) -> str | None:
    """The nearest class that is a library's. Transformers 5 dropped the ending "Fast"."""
    return next((parent.__name__.removesuffix("Fast") for parent in type(thing).__mro__ if _is_librarys(parent)), None)


def _members(thing: object) -> dict[str, Any]:
    return dict(getattr(thing, "__dict__", {}))


def _tokenizer(tokenizer: Any) -> dict[str, Any]:
    length = len(tokenizer) if hasattr(tokenizer, "__len__") else None
    return {"class": _library_class(tokenizer), "length": length, **of_tokenizer(tokenizer)}


def _arguments(arguments: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    owner = next((parent for parent in type(arguments).__mro__ if _is_librarys(parent)), None)
    if owner is None or not dataclasses.is_dataclass(owner):
        return {}, {}
    fields = dataclasses.fields(owner)
    values = _table({field.name: vars(arguments).get(field.name) for field in fields})
    defaults = _table({field.name: field.default for field in fields})
    return values, {name: defaults.get(name) for name, value in values.items() if value != defaults.get(name)}


def _table(members: Mapping[str, Any]) -> dict[str, Any]:
    return dict(list(_entries(members, ""))[:_MOST])


def _entries(members: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in members.items():
        if not isinstance(name, str) or not name.isidentifier() or len(name) > 60:
            continue
        if not prefix and (name in _NESTED or name in ("text_config", "vision_config")):
            yield from _entries(value if isinstance(value, Mapping) else _members(value), f"{name}.")
        elif value is None or _plain(name, value) is not None:
            yield prefix + name, _plain(name, value)


def _plain(name: str, value: Any) -> Any:
    value = value.value if isinstance(value, enum.Enum) else value
    if name in _MODULES and isinstance(value, (list, set)):
        return sorted({one for one in (str(one).rpartition(".")[2] for one in value) if one.isidentifier()})[:32]
    if isinstance(value, (list, tuple)) and 0 < len(value) <= 8 and name in ("betas", "lr", "loss_type"):
        parts = [_plain(name, one) for one in value]
        return None if None in parts else parts[0] if len(parts) == 1 else parts
    if isinstance(value, str):
        return value if name in _WORDS and value.isidentifier() and len(value) <= 32 else None
    return value if type(value) in (bool, int, float) and math.isfinite(value) and abs(value) < 1e18 else None
