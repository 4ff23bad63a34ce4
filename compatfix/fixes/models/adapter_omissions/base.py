"""Which tensors of the model under an adapter are not what loading that model again gives."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from compatfix.fixes.models.samples import Held, Sample, held, is_whole
from compatfix.runtime.protocols import Module


class _Loading(NamedTuple):
    modules: WeakSet[Module]
    drawn: dict[str, WeakSet[Module]]  # by a tensor's name, the modules in which the checkpoint lacked it


_loaded: WeakKeyDictionary[Module, _Loading] = WeakKeyDictionary()
# By module: its tensors when it first got an adapter, and the names of those known to be its own since.
_first: WeakKeyDictionary[Module, dict[str, Sample | None]] = WeakKeyDictionary()
_apart: WeakKeyDictionary[Module, set[str]] = WeakKeyDictionary()


def _is_quantized(module: Module) -> bool:
    """Such a layer may have a bias that no checkpoint holds, and that is always zero."""
    tensors = (*module._parameters.values(), *module._buffers.values())
    return any(one is not None and one.ndim > 1 and not one.is_floating_point() for one in tensors)


def note_loading(model: Module, lacking: Iterable[str]) -> None:
    """`from_pretrained` has returned this model."""
    modules = dict(model.named_modules())
    _loaded[model] = _Loading(WeakSet(modules.values()), {})
    for holder, _, name in (path.rpartition(".") for path in lacking):
        if holder in modules and not _is_quantized(modules[holder]):
            _loaded[model].drawn.setdefault(name, WeakSet()).add(modules[holder])


def note_saving(model: Module) -> None:
    """The whole model was saved, so that folder can be the base of its next adapter."""
    if model in _first or model in _apart:
        for module in model.modules():
            _first.pop(module, None)
            _apart.pop(module, None)
        if model in _loaded:
            _loaded[model].modules.update(model.modules())


def _own(model: Module, adapters: Iterable[str]) -> Iterator[Held]:
    """The tensors that are not an adapter's, and not kept aside while an adapter's copy is in use."""
    foreign = {*adapters, "original_module"}
    return (one for one in held(model) if foreign.isdisjoint(one.path.split(".")))


def _adapted(model: Module) -> dict[Module, Module]:
    """By each layer that has an adapter, PEFT's layer around it."""
    layers = [one for one in model.modules() if "base_layer" in one._modules and hasattr(one, "merged_adapters")]
    return {inner: layer for layer in reversed(layers) for inner in layer.base_layer.modules()}


def _is_merged_into(one: Held, layer: Module | None) -> bool:
    """Merging changes it, and unmerging leaves rounding errors. Plain LoRA is known to leave the bias alone."""
    if layer is None or one.name not in one.module._parameters:
        return False
    return one.name != "bias" or not hasattr(layer, "lora_A") or any(getattr(layer, "lora_bias", {}).values())


def _changed(one: Held, tensor: Any, layer: Module | None) -> bool:
    before = _first.get(one.module, {}).get(one.name)
    return before is not None and not _is_merged_into(one, layer) and before.became(Sample.of(tensor, one.module))


def _unmerged(one: Held, layer: Module) -> Any:
    """The adapter acts on the tensor again once it is loaded."""
    copies: dict[int, Any] = {}
    copy.deepcopy(layer, copies).unmerge()
    return getattr(copies[id(one.module)], one.name)


def before_adapter(model: Module) -> None:
    """Note what was drawn, what was replaced since loading, and what an earlier adapter has left in the model."""
    tensors = list(_own(model, getattr(model, "peft_config", ())))
    layers = _adapted(model)
    apart = [one for one in tensors if _changed(one, one.tensor, layers.get(one.module))]
    for part in (module for module in model.modules() if module in _loaded):
        loading, inside = _loaded[part], set(part.modules())
        ours = [one for one in tensors if one.module in inside]
        apart += [one for one in ours if one.module in loading.drawn.get(one.name, ())]
        new = [one for one in ours if one.module not in loading.modules and one.module not in _first]
        # Where much of a model is new, it was converted, as by a library of kernels, and will be again.
        if 2 * sum(one.tensor.numel() for one in new) < sum(one.tensor.numel() for one in ours):
            apart += [one for one in new if type(one.module).__module__.startswith("torch.nn.")]
    for one in apart:
        _apart.setdefault(one.module, set()).add(one.name)


def after_adapter(model: Module, adapters: Iterable[str]) -> None:
    """Sample the tensors. What an adapter's initialization has done to them, as PiSSA's does, loading does again."""
    for one in _own(model, adapters):
        if one.name not in _first.setdefault(one.module, {}):
            _first[one.module][one.name] = Sample.of(one.tensor, one.module)
    for module in model.modules():
        _first.setdefault(module, {})


def own_tensors(model: Module, base: Module, gathered: dict[str, Any] | None) -> Iterator[tuple[Held, Any]]:
    """The base's tensors that the adapters of `model` need beside them, each with its value if that is at hand."""
    layers = _adapted(model)
    within, seen = set(base.modules()), base in _first  # not seen: its adapter is older than apply(), or it is a copy
    for one in _own(model, model.peft_config):
        if one.module not in within or not one.is_persistent:
            continue
        added = seen and one.module not in _first and type(one.module).__module__.startswith("torch.nn.")
        value = one.tensor if gathered is None else gathered.get(one.path)
        known = one.tensor.requires_grad or added or one.name in _apart.get(one.module, ())
        layer = layers.get(one.module)
        if known or (value is not None and _changed(one, value, layer)):
            if value is not None and layer is not None and layer.merged_adapters and _is_merged_into(one, layer):
                value = _unmerged(one, layer) if is_whole(one.tensor) else None
            yield one, value


def is_spare_pooler(one: Held) -> bool:
    """Whether loading drew it for the pooler of a model without a head, and nothing shows that the pooler is used."""
    for model, loading in _loaded.items():
        pooler = model._modules.get("pooler")
        if pooler is not None and model.base_model is model and one.module in loading.drawn.get(one.name, ()):
            trained = any(
                "lora_B" in path and is_whole(part) and part.any() for path, part in pooler.named_parameters()
            )
            touched = trained or one.tensor.requires_grad or _changed(one, one.tensor, _adapted(pooler).get(one.module))
            return not touched and one.module in set(pooler.modules())
    return False
