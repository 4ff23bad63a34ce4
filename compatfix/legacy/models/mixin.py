"""The steps of `generate` as transformers 4 took them. Upstream's own loop calls these, for older classes only."""

from __future__ import annotations

from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch
from transformers import Cache, EncoderDecoderCache, GenerationMixin, LogitsProcessorList

from compatfix.core import functions
from compatfix.core.patching import Patcher
from compatfix.core.protocols import Tensor
from compatfix.legacy.models import evidence
from compatfix.legacy.models.evidence import Caching
from compatfix.legacy.restored import caches

Keywords = dict[str, Any]  # as `model_kwargs`, the state that the loop carries along
Stock = Callable[..., Any]
OLD_NAME = "past_key_values"
_TAKEN = functions.parameters(GenerationMixin.prepare_inputs_for_generation)
NAME = "cache" if "cache" in _TAKEN else OLD_NAME  # what the installed release calls it
HAS_POSITIONS = "cache_position" in _TAKEN  # until 5.4


def cached_length(cache: Any) -> int:
    """The number of tokens in a Cache or in tuples. Upstream, too, took a tuple's third dimension for it."""
    if hasattr(cache, "get_seq_length"):
        return int(cache.get_seq_length())
    return int(cache[0][0].shape[2]) if cache and cache[0] is not None else 0


def _first_positions(model: Any, length: int, device: Any, state: Keywords) -> Keywords:
    if state.get("cache_position") is None:
        if state.get("inputs_embeds") is not None and not model.config.is_encoder_decoder:
            length = state["inputs_embeds"].shape[1]
        seen = cached_length(state.get(OLD_NAME, state.get(NAME)))
        state["cache_position"] = torch.arange(length, device=device)[seen:]
    return state


def _validate_model_kwargs(stock: Stock, self: Any, /, model_kwargs: Keywords) -> None:
    stock(self, {name: one for name, one in model_kwargs.items() if name != NAME})


def _prepare_generation_config(stock: Stock, self: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Keywords]:
    generation_config, model_kwargs = stock(self, *args, **kwargs)
    vars(generation_config).setdefault("forced_decoder_ids", None)  # which copies of Whisper's `generate` read
    return generation_config, model_kwargs


def _prepare_position_ids_for_generation(
    stock: Stock, self: Any, /, inputs_tensor: Tensor, model_kwargs: Keywords
) -> Tensor:
    """An older class takes `position_ids` as the caller's, and would not cut them to the new tokens."""
    cls = type(self)
    is_last = functions.innermost(cls._prepare_position_ids_for_generation) is functions.innermost(stock)
    if is_last and evidence.prepares_as_before(cls):
        return None
    return stock(self, inputs_tensor, model_kwargs)


def _prepare_cache_for_generation(
    stock: Stock, self: Any, /, generation_config: Any, model_kwargs: Keywords, *args: Any, **kwargs: Any
) -> None:
    cls, given = type(self), model_kwargs.get(NAME)
    caching, is_default = evidence.caching(cls), given is None and not generation_config.cache_implementation
    if isinstance(given, (tuple, list)):
        if given and caching is not Caching.TUPLES and evidence.extends_architecture(cls):
            model_kwargs[NAME] = caches.from_tuples(given)
    elif not is_default or caching is Caching.OBJECTS or evidence.extends_architecture(cls):
        stock(self, generation_config, model_kwargs, *args, **kwargs)
    elif caching is Caching.EITHER and generation_config.use_cache:
        cache = caches.EarlierCache()  # upstream's would drop what is outside a sliding window
        is_crossed = self.config.is_encoder_decoder
        model_kwargs[NAME] = EncoderDecoderCache(cache, caches.EarlierCache()) if is_crossed else cache


def _get_initial_cache_position(self: Any, /, *args: Any) -> Keywords:
    """It took (input_ids, model_kwargs) until 4.52, and then (length, device, model_kwargs)."""
    length, device = (args[0].shape[1], args[0].device) if len(args) == 2 else args[:2]
    return _first_positions(self, length, device, args[-1])


def _prefill(
    stock: Stock,
    self: Any,
    /,
    input_ids: Tensor,
    generation_config: Any,
    model_kwargs: Keywords,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if model_kwargs.get("position_ids", 0) is None:
        del model_kwargs["position_ids"]
    length = getattr(generation_config, "_mask_length", None)
    if length is not None and model_kwargs.get("attention_mask") is None:  # upstream drops a mask of all ones
        model_kwargs["attention_mask"] = input_ids.new_ones(len(input_ids), length)
    _first_positions(self, input_ids.shape[1], input_ids.device, model_kwargs)
    if isinstance(model_kwargs.get(NAME), (tuple, list)):  # from 5.24 upstream does not look under the old name
        model_kwargs[OLD_NAME] = model_kwargs.pop(NAME)
    outputs = stock(self, input_ids, generation_config, model_kwargs, *args, **kwargs)
    model_kwargs[NAME] = model_kwargs.pop(OLD_NAME, model_kwargs.get(NAME))  # where beam search will look for it
    return outputs


def prepare_inputs_for_generation(
    stock: Stock,
    self: Any,
    /,
    input_ids: Tensor,
    past_key_values: Any = None,
    attention_mask: Tensor = None,
    inputs_embeds: Tensor = None,
    cache_position: Tensor = None,
    **kwargs: Any,
) -> Keywords:
    """Takes the cache under either name and in either form, and returns it as it was given."""
    name = NAME if NAME in kwargs else OLD_NAME
    cache, taken = kwargs.pop(NAME, past_key_values), functions.parameters(self.forward)
    if cache_position is None:
        length = max(input_ids.shape[1], 0 if inputs_embeds is None else inputs_embeds.shape[1])
        seen = cached_length(cache)
        count = kwargs.get("next_sequence_length") or (1 if seen and inputs_embeds is not None else length - seen)
        cache_position = torch.arange(max(count, 1), device=input_ids.device) + seen
    kwargs |= {"attention_mask": attention_mask, "inputs_embeds": inputs_embeds}
    if "is_first_iteration" in _TAKEN:
        kwargs.setdefault("is_first_iteration", not cached_length(cache))
    if "next_sequence_length" in _TAKEN:
        kwargs["next_sequence_length"] = None if cache is None else len(cache_position)
    if HAS_POSITIONS:
        kwargs["cache_position"] = cache_position
    if "position_ids" in taken and kwargs.get("position_ids") is None and not self.config.is_encoder_decoder:
        kwargs["position_ids"] = _positions(attention_mask)
    can_pass = isinstance(cache, Cache) or HAS_POSITIONS
    inputs: Keywords = stock(self, input_ids, **{NAME: cache if can_pass else None}, **kwargs)
    inputs.pop(NAME, None)
    inputs |= {} if cache is None else {name: cache}
    return inputs | ({"cache_position": cache_position} if "cache_position" in taken else {})


def _update_model_kwargs_for_generation(
    stock: Stock,
    self: Any,
    /,
    outputs: Any,
    model_kwargs: Keywords,
    is_encoder_decoder: bool = False,
    *_: Any,
    **kwargs: Any,
) -> Keywords:
    name, positions = NAME if NAME in model_kwargs else OLD_NAME, model_kwargs.get("cache_position")
    cache, count = _returned(outputs), kwargs.get("num_new_tokens", 1)
    cache = model_kwargs.get(name) if cache is None else cache  # a Cache is filled in place
    model_kwargs["cache_position"] = torch.arange(1)  # it is set below; up to 5.3 upstream needs one
    state: Keywords = stock(self, outputs, model_kwargs, is_encoder_decoder, num_new_tokens=count)
    for key in (NAME, OLD_NAME, "cache_position"):
        state.pop(key, None)
    if cache is not None:
        state[name] = cache
    if positions is not None:
        new = positions[-1:] + 1 + torch.arange(count, device=positions.device)
        is_cached = cache is not None and model_kwargs.get("use_cache", True)
        state["cache_position"] = new[-1:] if is_cached else torch.cat([positions, new])
    return state


def _extract_past_from_model_output(self: Any, /, outputs: Any, standardize_cache_format: bool | None = None) -> Any:
    """Code from before 4.42 passes the second argument and expects the cache. Later code expects its name too."""
    return (OLD_NAME, _returned(outputs)) if standardize_cache_format is None else _returned(outputs)


def _get_logits_warper(self: Any, /, generation_config: Any, device: Any = None) -> Any:
    """From 4.45 `_get_logits_processor` includes the warpers, so none is left to apply after it."""
    return LogitsProcessorList()


_STEPS: tuple[Stock, ...] = (
    _validate_model_kwargs,
    _prepare_generation_config,
    _prepare_position_ids_for_generation,
    _prepare_cache_for_generation,
    _prefill,
    prepare_inputs_for_generation,
    _update_model_kwargs_for_generation,
)
_HELPERS: tuple[Stock, ...] = (_get_initial_cache_position, _extract_past_from_model_output, _get_logits_warper)


def install(patcher: Patcher, earlier: Container[type]) -> None:
    """For the classes in `earlier`. They get no base class of ours, since a pickle of one would then need compatfix."""

    def dispatch(step: Stock, stock: Stock, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(model) not in earlier:
            return stock(model, *args, **kwargs)
        return step(model, *args, **kwargs) if step in _HELPERS else step(stock, model, *args, **kwargs)

    for step in (*_STEPS, *_HELPERS):
        if hasattr(GenerationMixin, step.__name__):
            patcher.wrap(GenerationMixin, step.__name__, partial(dispatch, step))
        elif step in _HELPERS:
            patcher.set(GenerationMixin, step.__name__, step)


def _returned(outputs: Any) -> Any:
    return outputs.get(OLD_NAME if OLD_NAME in outputs.keys() else NAME)  # noqa: SIM118


def _positions(attention_mask: Tensor) -> Tensor:
    if attention_mask is None or attention_mask.ndim != 2:
        return None
    return (attention_mask.long().cumsum(-1) - 1).masked_fill(attention_mask == 0, 1)
