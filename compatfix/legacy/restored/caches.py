"""Members that the caches have lost. A model's `forward` calls them, so they log nothing."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, MutableSequence, Sequence
from typing import Any

from transformers import cache_utils

from compatfix.core.protocols import Tensor

Layers = Sequence[Sequence[Tensor]]


def _limit(cache: Any, layer_idx: int) -> int:
    """How many tokens a layer can hold, or -1."""
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", None)
    if layers is None:  # before 4.54
        return int(cache.get_max_cache_shape() or -1)
    if layer_idx >= len(layers):
        return -1
    layer = layers[layer_idx]
    return int(layer.get_max_length() if hasattr(layer, "get_max_length") else layer.get_max_cache_shape())


def get_max_cache_shape(self: Any, layer_idx: int = 0) -> int:
    """How many tokens the cache can hold, or -1."""
    return _limit(self, layer_idx)


def get_max_length(self: Any) -> int | None:
    """How many tokens the cache can hold, or None."""
    return None if isinstance(self, cache_utils.DynamicCache) or _limit(self, 0) < 0 else _limit(self, 0)


def get_usable_length(self: Any, new_seq_length: int, layer_idx: int = 0) -> int:
    """How many of the cached tokens remain when the new ones are added."""
    limit, length = get_max_length(self), self.get_seq_length(layer_idx)
    return int(length if limit is None else min(length, limit - new_seq_length))


def _is_plain(cache: Any) -> bool:
    return type(cache) in (cache_utils.DynamicCache, EarlierCache)


class _SeenTokens:
    """A subclass that counts for itself assigns `_seen_tokens`, which then comes first."""

    def __get__(self, cache: Any, owner: type | None = None) -> Any:
        if cache is None:
            return self
        counted = None if _is_plain(cache) else vars(cache).get("_seen_tokens")
        return cache.get_seq_length() if counted is None else counted


seen_tokens = _SeenTokens()


class _Tensors(MutableSequence[Tensor]):
    """The keys or the values of all filled layers, as a list that reads from the cache and writes to it."""

    def __init__(self, cache: Any, name: str) -> None:
        self._layers, self._name = cache.layers, name

    def _read(self) -> list[Tensor]:
        tensors = [getattr(layer, self._name, None) for layer in self._layers]
        while tensors and tensors[-1] is None:
            tensors.pop()
        return tensors

    def write(self, tensors: list[Tensor]) -> None:
        self._layers.extend(cache_utils.DynamicLayer() for _ in range(len(tensors) - len(self._layers)))
        for layer, tensor in zip(self._layers, [*tensors, *[None] * len(self._layers)]):
            if getattr(layer, self._name, None) is not tensor:
                setattr(layer, self._name, tensor)
                layer.is_initialized = layer.keys is not None

    def __len__(self) -> int:
        return len(self._read())

    def __getitem__(self, index: Any) -> Any:
        return self._read()[index]

    def __setitem__(self, index: Any, tensor: Any) -> None:
        tensors = self._read()
        tensors[index] = tensor
        self.write(tensors)

    def __delitem__(self, index: Any) -> None:
        tensors = self._read()
        del tensors[index]
        self.write(tensors)

    def insert(self, index: int, tensor: Tensor) -> None:
        self[index:index] = [tensor]


def _list_of(name: str, attribute: str) -> property:
    """A subclass that assigns a list of its own keeps it."""

    def read(cache: Any) -> Any:
        return vars(cache)[attribute] if attribute in vars(cache) else _Tensors(cache, name)

    def assign(cache: Any, tensors: Iterable[Tensor]) -> None:
        if _is_plain(cache):
            _Tensors(cache, name).write(list(tensors))
        else:
            vars(cache)[attribute] = tensors

    return property(read, assign)


key_cache, value_cache = _list_of("keys", "key_cache"), _list_of("values", "value_cache")


def layer(self: Any, layer_idx: int) -> tuple[Tensor, ...]:
    """A layer's keys and values. An encoder-decoder's are followed by those of its cross-attention."""
    if hasattr(self, "self_attention_cache"):
        return (*layer(self.self_attention_cache, layer_idx), *layer(self.cross_attention_cache, layer_idx))
    if "key_cache" in vars(self):
        return self.key_cache[layer_idx], self.value_cache[layer_idx]
    return self.layers[layer_idx].keys, self.layers[layer_idx].values


def to_legacy_cache(self: Any) -> tuple[tuple[Tensor, ...], ...]:
    """One tuple for each layer."""
    if hasattr(self, "self_attention_cache") and not self.cross_attention_cache.get_seq_length():
        return to_legacy_cache(self.self_attention_cache)
    return tuple(layer(self, index) for index in range(len(vars(self).get("key_cache", self))))


def _filled(cache: Any, layers: Layers | None) -> Any:
    for index, (keys, values, *_) in enumerate(layers or ()):
        if keys is not None:
            cache.update(keys, values, index)
    return cache


def _from_pairs(cls: Any, past_key_values: Layers | None = None) -> Any:
    return _filled(EarlierCache() if cls is cache_utils.DynamicCache else cls(), past_key_values)


def _from_quadruples(cls: Any, past_key_values: Layers | None = None) -> Any:
    crossed = [one[2:] for one in past_key_values or () if len(one) > 2]
    return cls(_filled(EarlierCache(), past_key_values), _filled(EarlierCache(), crossed))


from_pairs, from_quadruples = classmethod(_from_pairs), classmethod(_from_quadruples)


def from_tuples(layers: Layers) -> Any:
    """The cache that holds these tensors."""
    if len(layers[0]) == 4:
        return _from_quadruples(cache_utils.EncoderDecoderCache, layers)
    return _filled(EarlierCache(), layers)


class EarlierCache(cache_utils.DynamicCache):
    """A DynamicCache with the earlier meaning of the members that upstream kept and changed."""

    def get_max_length(self, layer_idx: int | None = None) -> None:
        """None meant no limit. It is -1 now."""

    get_max_cache_shape = get_max_length

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        """Pairs. There is a third item now."""
        return iter(to_legacy_cache(self))


def as_earlier(cache: Any) -> Any:
    """For upstream's DynamicCache, an EarlierCache that shares its state."""
    if type(cache) is not cache_utils.DynamicCache:
        return cache
    view = EarlierCache()
    view.__dict__ = cache.__dict__
    return view
