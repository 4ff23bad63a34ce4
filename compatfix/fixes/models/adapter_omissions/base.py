"""Which tensors of the model under an adapter are not what loading that model again gives."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from compatfix.fixes.models.samples import Held, Sample, held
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


def _is_merged_into(one: Held) -> bool:
    """Merging and unmerging leave rounding errors in it."""
    return one.path.endswith("base_layer.weight")


def _changed(one: Held, tensor: Any) -> bool:
    before = _first.get(one.module, {}).get(one.name)
    return before is not None and not _is_merged_into(one) and before.became(Sample.of(tensor, one.module))


def before_adapter(model: Module) -> None:
    """Note what was drawn, what was replaced since loading, and what an earlier adapter has left in the model."""
    tensors = list(_own(model, getattr(model, "peft_config", ())))
    apart = [one for one in tensors if _changed(one, one.tensor)]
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


def own_tensors(model: Module, base: Module, gathered: dict[str, Any] | None) -> Iterator[Held]:
    """The base's tensors that the adapters of `model` need beside them."""
    within, seen = set(base.modules()), base in _first  # not seen: its adapter is older than apply(), or it is a copy
    for one in _own(model, model.peft_config):
        if one.module not in within or not one.is_persistent:
            continue
        added = seen and one.module not in _first and type(one.module).__module__.startswith("torch.nn.")
        value = one.tensor if gathered is None else gathered.get(one.path)
        known = one.tensor.requires_grad or added or one.name in _apart.get(one.module, ())
        if known or (value is not None and _changed(one, value)):
            yield one
