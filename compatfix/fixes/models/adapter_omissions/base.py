"""Finds the tensors of the model under an adapter that loading that model again would not give.

Events only make a tensor a suspect: it is trainable, its sample has changed, or its layer is new. The base model's
files then decide, so an adapter that was right is saved as it is unpatched.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from compatfix.core import messages
from compatfix.core.protocols import Module, Tensor
from compatfix.core.tensors import Held, Sample, held, is_whole, listed, modules_of
from compatfix.files.loading import Load
from compatfix.files.loading.stored import Stored

ID = "adapter-omissions"


class _Loading(NamedTuple):
    files: tuple[str, ...]
    modules: WeakSet[Module]
    rows: WeakKeyDictionary[Module, int]  # of each embedding


@dataclass
class _History:
    """What is known of one module's tensors, by their names."""

    random: set[str] = field(default_factory=set)  # the checkpoint lacked them
    changed: set[str] = field(default_factory=set)  # before the present adapter was added
    overwritten: set[str] = field(default_factory=set)  # by an adapter's file
    new: set[str] = field(default_factory=set)  # the module was put in or resized after loading
    samples: dict[str, Sample | None] | None = None  # from when the model first got an adapter
    merged: list[str] | None = None  # PEFT's own list of the adapters that are merged into it
    mergeable: set[str] = field(default_factory=set)  # what merging changes


_loaded: WeakKeyDictionary[Module, _Loading] = WeakKeyDictionary()
_histories: WeakKeyDictionary[Module, _History] = WeakKeyDictionary()


def _history(module: Module) -> _History:
    return _histories.get(module) or _histories.setdefault(module, _History())


def _is_quantized(module: Module) -> bool:
    """Such a layer may have a bias that no checkpoint holds, and that is always zero."""
    tensors = (*module._parameters.values(), *module._buffers.values())
    return any(one is not None and one.ndim > 1 and not one.is_floating_point() for one in tensors)


def _rows(module: Module) -> int | None:
    return vars(module).get("num_embeddings")


def note_loading(load: Load) -> None:
    """`from_pretrained` has returned a model."""
    if not (weights := load.weights):
        return
    modules = dict(weights.model.named_modules())
    rows = WeakKeyDictionary({module: count for module in modules.values() if (count := _rows(module))})
    _loaded[weights.model] = _Loading(weights.files, WeakSet(modules.values()), rows)
    for holder, _, name in (path.rpartition(".") for path in weights.missing):
        if holder in modules and not _is_quantized(modules[holder]):
            _history(modules[holder]).random.add(name)


def note_saving(model: Module) -> None:
    """The whole model was saved, so that folder can be the base of its next adapter."""
    if model in _histories:
        for module in model.modules():
            _histories[module] = _History(random=_history(module).random)
        if model in _loaded:
            _loaded[model].modules.update(model.modules())
            _loaded[model].rows.clear()


def note_overwriting(one: Held) -> None:
    """An adapter's file is about to give this tensor another value."""
    _history(one.module).overwritten.add(one.name)


def was_overwritten(one: Held) -> bool:
    """Whether its value came from an adapter's file."""
    return one.module in _histories and one.name in _histories[one.module].overwritten


def base_tensors(model: Module, adapters: Iterable[str]) -> Iterator[Held]:
    """The tensors that are not an adapter's, and not kept aside while an adapter's copy is in use."""
    foreign = {*adapters, "original_module"}
    return (one for one in held(model) if foreign.isdisjoint(one.path.split(".")))


def adapted_layers(model: Module) -> dict[Module, Module]:
    """By each layer that has an adapter, PEFT's layer around it."""
    layers = [one for one in modules_of(model) if "base_layer" in one._modules and hasattr(one, "merged_adapters")]
    return {inner: layer for layer in reversed(layers) for inner in layer.base_layer.modules()}


def _is_merged_into(one: Held, layer: Module | None) -> bool:
    """Merging changes it, and unmerging leaves rounding errors. Plain LoRA is known to leave the bias alone."""
    if layer is None or not one.is_parameter:
        return False
    return one.name != "bias" or not hasattr(layer, "lora_A") or any(getattr(layer, "lora_bias", {}).values())


def _has_changed(one: Held, tensor: Tensor, layer: Module | None) -> bool:
    before = (_history(one.module).samples or {}).get(one.name)
    return before is not None and not _is_merged_into(one, layer) and before.became(Sample.of(tensor, one.module))


def _unmerged(one: Held, layer: Module) -> Tensor:
    """The adapter acts on the tensor again once it is loaded."""
    copies: dict[int, Module] = {}
    copy.deepcopy(layer, copies).unmerge()
    return getattr(copies[id(one.module)], one.name)


def _is_torchs(module: Module) -> bool:
    return type(module).__module__.startswith("torch.nn.")


def before_adapter(model: Module) -> None:
    """Note which layers were put in since loading, and what an earlier adapter has left in the model."""
    tensors, layers = list(base_tensors(model, getattr(model, "peft_config", ()))), adapted_layers(model)
    for one in tensors:
        history = _history(one.module)
        if history.samples and history.merged == [] and one.name in history.mergeable:
            history.samples.pop(one.name, None)  # any merge was undone, but for rounding
        elif _has_changed(one, one.tensor, layers.get(one.module)):
            history.changed.add(one.name)
    for part in (module for module in modules_of(model) if module in _loaded):
        loading, inside = _loaded[part], set(modules_of(part))
        ours = [one for one in tensors if one.module in inside]
        new = [one for one in ours if one.module not in loading.modules and _history(one.module).samples is None]
        # Where much of a model is new, it was converted, as by a library of kernels, and will be again.
        if 2 * sum(one.tensor.numel() for one in new) >= sum(one.tensor.numel() for one in ours):
            new = []
        resized = [one for one in ours if loading.rows.get(one.module, _rows(one.module)) != _rows(one.module)]
        for one in (*resized, *(one for one in new if _is_torchs(one.module))):
            _history(one.module).new.add(one.name)


def after_adapter(model: Module, adapters: Iterable[str]) -> None:
    """Sample the tensors. What an adapter's initialization has done to them, as PiSSA's does, loading does again."""
    layers = adapted_layers(model)
    holders = (module for module in modules_of(model) if module._parameters or module._buffers or module._modules)
    for history in map(_history, holders):  # an adapter brings many empty containers
        history.samples = history.samples or {}
    for one in base_tensors(model, adapters):
        history, layer = _history(one.module), layers.get(one.module)
        if history.samples is not None and one.name not in history.samples:
            history.samples[one.name] = Sample.of(one.tensor, one.module)
        if layer is not None and _is_merged_into(one, layer):
            history.merged = layer.merged_adapters
            history.mergeable.add(one.name)


class _BaseFiles:
    """The files of each part of a model that was loaded. They are opened at the first question."""

    def __init__(self, model: Module) -> None:
        self._parts = [module for module in model.modules() if module in _loaded]
        self._opened: dict[Module, tuple[Stored, dict[Module, str]]] = {}

    def give(self, one: Held, value: Tensor | None) -> bool | None:
        """Whether they give this value; None if that cannot be told."""
        for part in reversed(self._parts) if value is not None and is_whole(value) else ():  # the innermost first
            with suppress(OSError, RuntimeError):  # deleted since, or in torch's oldest format
                if part not in self._opened and _loaded[part].files:
                    paths = {module: name.replace(".base_layer", "") for name, module in part.named_modules()}
                    self._opened[part] = Stored(_loaded[part].files), paths
                if part in self._opened and one.module in self._opened[part][1]:
                    stored, paths = self._opened[part]
                    return stored.gives(f"{paths[one.module]}.{one.name}".lstrip("."), value)
        return None


def needed(
    model: Module, base: Module, gathered: dict[str, Tensor] | None, saved: Iterable[str]
) -> Iterator[tuple[Held, Tensor | None]]:
    """The base's tensors that the adapters of `model` need besides those `saved`, each with its value if at hand."""
    layers, within, files, saved = adapted_layers(model), set(base.modules()), _BaseFiles(model), set(saved)
    was_sampled = _history(base).samples is not None  # not if its adapter is older than apply(), or it is a copy
    for one in base_tensors(model, model.peft_config):
        if one.module not in within or not one.is_persistent or one.path in saved:
            continue
        history, layer = _history(one.module), layers.get(one.module)
        value = one.tensor if gathered is None else gathered.get(one.path)
        is_new = one.name in history.new or (was_sampled and history.samples is None and _is_torchs(one.module))
        is_noted = one.name in history.changed or one.name in history.overwritten
        is_changed = is_noted or (value is not None and _has_changed(one, value, layer))
        if not (one.name in history.random or one.tensor.requires_grad or is_changed or is_new):
            continue
        if value is not None and layer is not None and layer.merged_adapters and _is_merged_into(one, layer):
            value = _unmerged(one, layer) if is_whole(one.tensor) else None
        given = False if one.name in history.random else files.give(one, one.tensor if value is None else value)
        if given is False or (given is None and (is_changed or one.tensor.requires_grad)):
            yield one, value


def is_spare_pooler(one: Held) -> bool:
    """Whether it is in the random pooler of a model without a head, and nothing shows that the pooler is used."""
    for model in _loaded:
        pooler = model._modules.get("pooler")
        if pooler is not None and model.base_model is model and one.module in set(pooler.modules()):
            trained = any(
                "lora_B" in path and is_whole(part) and part.any() for path, part in pooler.named_parameters()
            )
            changed = _has_changed(one, one.tensor, adapted_layers(pooler).get(one.module))
            return one.name in _history(one.module).random and not (trained or changed or one.tensor.requires_grad)
    return False


def inner_of(model: Module) -> Module:
    """The model under a PeftModel."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def embeddings(model: Module) -> set[Module]:
    """The modules of the input and output embeddings."""
    layers = (getattr(model, f"get_{end}_embeddings", lambda: None)() for end in ("input", "output"))
    return {module for layer in layers if layer is not None for module in layer.modules()}


def warn_of_the_base(names: list[str]) -> None:
    """If adapters disagree on these tensors."""
    if names:
        messages.alarm(
            f"{ID}: this model's adapters were trained on different values of {listed(names, 1)}, and they "
            "share the base model's. For an adapter's exact outputs, load it alone."
        )
