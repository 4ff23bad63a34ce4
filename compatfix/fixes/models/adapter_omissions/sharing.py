"""Keeps what was added to one adapter's file out of the way of a model's other adapters.

PEFT loads a tensor that is not in `modules_to_save` into the base, which all adapters share. It refuses to combine two
adapters that copy the same layer, and cannot both copy a layer and adapt it.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from compatfix.core import tensors
from compatfix.core.protocols import Module, Tensor
from compatfix.fixes.models.adapter_omissions import base, modules_to_save


def differs(one: Tensor, other: Tensor) -> bool:
    """A cast is no difference. Tensors whose values are not at hand count as different."""
    if not (tensors.is_whole(one) and tensors.is_whole(other)) or one.shape != other.shape:
        return True
    return not tensors.is_cast_of(one.detach(), other.detach().to(one.device))


def _are_alike(first: Module, *others: Module) -> bool:
    state = first.state_dict()
    return not any(differs(state[name], one) for other in others for name, one in other.state_dict().items())


def _plain(name: str) -> str:
    return name.replace("_orig_mod.", "").replace(".base_layer.", ".").removeprefix("base_model.model.")


def for_the_base(
    model: Module, saved: dict[str, Tensor], adapter: str, embeddings: set[Module]
) -> dict[str, tensors.Held]:
    """By their names in an adapter's file, the base's tensors that PEFT would not have saved by itself."""
    in_base = base.base_tensors(model, model.peft_config)
    places = {_plain(held.path): held for held in in_base if held.module not in embeddings}
    found = {name: places[_plain(name)] for name in saved if _plain(name) in places}
    if not found:
        return found
    usual = sys.modules["peft"].get_peft_model_state_dict(model, adapter_name=adapter, save_embedding_layers=False)
    plain = set(map(_plain, usual))
    return {name: one for name, one in found.items() if _plain(name) not in plain}


class Copied(NamedTuple):
    """A layer in PEFT's `ModulesToSaveWrapper`, with a copy that the user did not ask for."""

    path: str
    parent: Module
    wrapper: Module
    added: dict[str, str]  # by each adapter that has such a copy, its entry in `modules_to_save`

    def put(self, layer: Module) -> None:
        """Put this layer in the wrapper's place."""
        self.parent._modules[self.path.rpartition(".")[2]] = layer

    def listed(self, adapters: list[str]) -> list[str]:
        """Those whose copy the user asked for."""
        return [
            adapter for adapter in adapters if adapter in self.wrapper.modules_to_save and adapter not in self.added
        ]

    def is_disputed(self, adapters: list[str]) -> bool:
        """Whether these adapters were trained on different values, and the user has not said whose count."""
        copies = dict(self.wrapper.modules_to_save)
        layers = (copies.get(adapter, self.wrapper.original_module) for adapter in adapters)
        return len(adapters) > 1 and not self.listed(adapters) and not _are_alike(*layers)

    def choice(self, adapters: list[str]) -> str | None:
        """Whose copy serves these adapters together. None is the base's layer, as unpatched."""
        if listed := self.listed(adapters):
            return listed[0]
        return (
            None
            if self.is_disputed(adapters)
            else next((adapter for adapter in adapters if adapter in self.added), None)
        )

    def use(self, adapter: str | None, *args: Any, **kwargs: Any) -> None:
        """Activate that copy. The other arguments are those of `set_adapter`."""
        if hasattr(type(self.wrapper), "check_set_adapter"):  # from PEFT 0.18 a wrapper can have no active adapter
            self.wrapper.set_adapter(adapter or [], *args, **kwargs)
            return
        if adapter:
            self.wrapper.set_adapter(adapter)
        modules_to_save.enable(self.wrapper, adapter is not None)


def _names(path: str, entry: str) -> bool:
    return f".{path}".replace("._orig_mod", "").endswith(f".{entry}")


def copied(model: Module, adapters: list[str]) -> list[Copied]:
    """All such layers, but for those that the user has listed in two of these adapters: there PEFT's error stands."""
    entries = {name: modules_to_save.added(config) for name, config in getattr(model, "peft_config", {}).items()}
    layers = []
    for path, wrapper in model.named_modules() if any(entries.values()) else ():
        if "modules_to_save" in wrapper._modules:
            added = {
                adapter: name
                for adapter in wrapper.modules_to_save
                for name in entries.get(adapter, ())
                if _names(path, name)
            }
            layers.append(Copied(path, model.get_submodule(path.rpartition(".")[0]), wrapper, added))
    return [layer for layer in layers if layer.added and len(layer.listed(adapters)) < 2]


@contextmanager
def without_copies(layers: list[Copied]) -> Iterator[None]:
    """A block in which the model has the base's layers there, as it has unpatched."""
    for layer in layers:
        layer.put(layer.wrapper.original_module)
    try:
        yield
    finally:
        for layer in layers:
            layer.put(layer.wrapper)


def make_room(tuner: Module, model: Module, adapter: str) -> list[str]:
    """Give up the added copies of layers that another adapter acts on. Returns the layers whose values change."""
    configs, changed = tuner.peft_config, []
    if len(configs) == 1:
        return []
    if entries := modules_to_save.added(configs[adapter]):
        adapted = set(base.adapted_layers(model).values())
        paths = [path for path, module in model.named_modules() if module in adapted]
        for entry in (one for one in entries if any(_names(path, one) for path in paths)):
            modules_to_save.unlist(configs[adapter], entry)
    for layer in copied(model, []) if getattr(configs[adapter], "target_modules", None) else ():
        original, copies = layer.wrapper.original_module, layer.wrapper.modules_to_save
        if not layer.listed(list(copies)) and tuner._check_target_module_exists(configs[adapter], layer.path):
            changed += [] if _are_alike(original, *copies.values()) else [layer.path]
            layer.put(original)
            for owner, entry in layer.added.items():
                modules_to_save.unlist(configs[owner], entry)
    return changed
