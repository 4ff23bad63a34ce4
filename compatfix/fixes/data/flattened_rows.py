"""Only flash attention tells flattened rows apart by `position_ids`. From 4.53.1 most models do so with the other kinds
too, unless they make a cache, which Trainer turns off from 5.0.

Once a Trainer has a collator that flattens, its decoder makes no cache for such a batch, or is given a mask.

That also reaches any other model that shares its config object.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from compatfix.core import functions, messages, models
from compatfix.core.fix import Fix, Hook
from compatfix.core.patching import Patcher
from compatfix.core.protocols import Module, Tensor, Trainer
from compatfix.core.versions import Span

_ID = "flattened-rows"
_MIXING = ("eager", "sdpa")
_ONE_WINDOW = ("mistral", "mixtral", "phi3", "starcoder2")  # their sliding window is in the mask, for all layers
_LONG = 4096  # tokens in a batch. From here a mask costs more than the wait for the device that may spare it
# The wrapper is on the class. A Trainer's decoders are known by their config, which DataParallel's replicas share.
# Each is listed with whether its training batches can hold more than one sequence.
_configs: list[tuple[Any, bool]] = []


def _is_flat(decoder: Module, given: dict[str, Any]) -> bool:
    bare = given.get("attention_mask") is None and given.get("past_key_values") is None
    if not bare or given.get("position_ids") is None or decoder.config._attn_implementation not in _MIXING:
        return False
    return any(decoder.config is one for one, _ in _configs)


def _is_long(positions: Tensor) -> bool:
    return bool(positions.ndim == 2 and positions.shape[1] >= _LONG)


def _holds_several(positions: Tensor) -> bool:
    """This waits for the device."""
    return bool((positions.diff() != 1).any())


@functions.compile_time
def _report(long: bool) -> None:
    messages.acted(_ID, "flattened sequences would have attended to each other", "they are now kept apart")
    if long:
        messages.say_once(
            f"without flash attention, a long flattened batch needs a dense attention mask ({_ID}).\n"
            "  It grows with the square of the tokens: at 32,000 it is 1.9 GiB in half precision, 3.8 in full.\n"
            '  If memory is short, use attn_implementation="flash_attention_2" or a smaller batch.'
        )


def _note_change(decoder: Module, positions: Tensor) -> None:
    if not decoder.training or any(joins and decoder.config is one for one, joins in _configs):
        _report(_is_long(positions))


def _without_cache(stock: Any, decoder: Module, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) > 1 or not _is_flat(decoder, kwargs) or kwargs.get("use_cache") is not None:
        return stock(decoder, *args, **kwargs)
    positions = kwargs["position_ids"]
    # One sequence needs no mask, and outside training it may want its cache.
    if (decoder.training and not _is_long(positions)) or _holds_several(positions):
        kwargs["use_cache"] = False
        checkpoints = decoder.training and getattr(decoder, "gradient_checkpointing", False)
        if getattr(decoder.config, "use_cache", False) and not checkpoints:
            _note_change(decoder, positions)
            # Upstream's mask is of booleans, and sdpa keeps a float copy of that for each layer.
            if _is_long(positions) and _has_one_mask(decoder.config):
                kwargs["attention_mask"] = _mask(decoder, positions)
    return stock(decoder, *args, **kwargs)


def _has_one_mask(config: Any) -> bool:
    if kinds := getattr(config, "layer_types", None):
        return all(kind == "full_attention" for kind in kinds)
    return config.model_type in _ONE_WINDOW or not getattr(config, "sliding_window", None)


def _mask(decoder: Module, positions: Tensor) -> Tensor:
    """Each token sees the earlier ones of its sequence. All layers share this tensor, so it has their dtype."""
    torch, config = sys.modules["torch"], decoder.config
    sequences = (positions.diff(prepend=positions[:, :1]) != 1).cumsum(-1)
    seen = (sequences[:, :, None] == sequences[:, None, :]).tril_()
    if config.model_type in _ONE_WINDOW and config.sliding_window:
        seen.triu_(1 - config.sliding_window)
    zero = positions.new_zeros((1, 1), dtype=decoder.get_input_embeddings().weight.dtype)
    zero = zero @ zero  # in autocast's dtype, if that is on
    return torch.where(seen, zero, torch.finfo(zero.dtype).min)[:, None]


def _with_mask(stock: Any, decoder: Module, /, *args: Any, **kwargs: Any) -> Any:
    flat = len(args) < 2 and _is_flat(decoder, kwargs) and kwargs["position_ids"].ndim == 2
    if flat and (not _is_long(kwargs["position_ids"]) or _holds_several(kwargs["position_ids"])):
        kwargs["attention_mask"] = _mask(decoder, kwargs["position_ids"])
        _note_change(decoder, kwargs["position_ids"])
    return stock(decoder, *args, **kwargs)


def _way(decoder: Module) -> Any:
    """The wrapper that keeps this decoder's rows apart, if there is one."""
    if not functions.is_upstream(type(decoder).forward):
        return None
    make = functions.innermost(type(decoder).forward).__globals__.get("create_causal_mask")
    if make is not None and "position_ids" in functions.parameters(make):
        return _without_cache
    takes_mask = make is not None or hasattr(decoder, "_update_causal_mask")
    return _with_mask if takes_mask and not getattr(decoder.config, "use_sliding_window", False) else None


def _patch(patcher: Patcher, trainer_module: Any) -> None:
    wrapped: set[type] = set()
    _configs.clear()

    def keep_apart(model: Module, joins: bool) -> None:
        decoder, way = model.base_model, _way(model.base_model)
        if way is None:
            messages.say_once(
                f"{type(model).__name__} lets flattened sequences attend to each other. Use flash attention, or pad "
                "them."
            )
            return
        _configs[:] = [*(pair for pair in _configs if pair[0] is not decoder.config), (decoder.config, joins)]
        if type(decoder) not in wrapped:
            wrapped.add(type(decoder))
            patcher.wrap(type(decoder), "forward", way, traced=True)

    def include(trainer: Trainer, given: Iterable[Any]) -> None:
        flattening = getattr(sys.modules["transformers.data.data_collator"], "DataCollatorWithFlattening", ())
        collator = getattr(trainer, "data_collator", None)
        if isinstance(collator, flattening) or getattr(collator, "padding_free", False):
            for model in (models.unwrap(one) for one in given if isinstance(one, sys.modules["torch"].nn.Module)):
                if getattr(getattr(model, "config", None), "_attn_implementation", None) in _MIXING:
                    keep_apart(model, trainer.args.train_batch_size > 1 or not isinstance(collator, flattening))

    def init(stock: Any, trainer: Trainer, /, *args: Any, **kwargs: Any) -> None:
        stock(trainer, *args, **kwargs)
        include(trainer, [trainer.model])

    def train(stock: Any, trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
        # A teacher of the same kind gets the same batches.
        held = [one for one in vars(trainer).values() if isinstance(one, sys.modules["torch"].nn.Module)]
        include(trainer, [one for one in held if wrapped and any(type(part) in wrapped for part in one.modules())])
        return stock(trainer, *args, **kwargs)

    def model_init(stock: Any, trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
        include(trainer, [model := stock(trainer, *args, **kwargs)])
        return model

    for name, wrapper in (("__init__", init), ("train", train), ("call_model_init", model_init)):
        patcher.wrap(trainer_module.Trainer, name, wrapper)


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="Sequences that DataCollatorWithFlattening joins attend to each other.",
    symptom="No message is printed. The loss differs from that of the same sequences with padding.",
    remedy="In a Trainer with such a collator, each sequence attends only to itself, as with flash attention.",
    upstream="https://github.com/axolotl-ai-cloud/axolotl/pull/3796",
    affects=({"transformers": Span("4.44.0", "5.0.0")},),
    bites_if=[["causal-model", "flattened-rows"]],
    hooks=(Hook("transformers.trainer", _patch),),
    changes_numbers=True,
    only_if="you flatten sequences without flash attention",
)
