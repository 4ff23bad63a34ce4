"""Lists the layers that were added to an adapter's file in its `modules_to_save`.

PEFT then loads them into copies that belong to that adapter alone, and leaves the base and the other adapters as they
are. It would also train such a copy, so a tensor that was frozen gets an entry that names no module: "frozen:PATH".
Another such entry, "added:PATH", tells these layers from the ones that the user listed.
"""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from compatfix.core import tensors
from compatfix.core.protocols import Module, Tensor
from compatfix.files.formats import json_files
from compatfix.fixes.models.adapter_omissions.base import adapted_layers

_FROZEN, _ADDED = "frozen:", "added:"


def complete_layers(
    saved: dict[str, Tensor],
    added: list[tensors.Held],
    base: Module,
    listed: Iterable[str],
    gathered: dict[str, Tensor] | None,
) -> list[str]:
    """Add the rest of each layer that PEFT can copy to `saved`, and return the entries for `modules_to_save`.

    PEFT cannot copy a layer that has an adapter on it. Its tensors are loaded into the base, as a trained bias is.
    """
    names = {module: name.replace("_orig_mod.", "") for name, module in base.named_modules()}
    adapted, entries = adapted_layers(base), list[str]()
    for module, start in {one.module: one.path.removesuffix(one.name) for one in added}.items():
        name, own = names[module], [entry for entry in tensors.own(module, start) if entry.is_persistent]
        values = {entry.path: entry.tensor.detach() if gathered is None else gathered.get(entry.path) for entry in own}
        # Older releases of PEFT look for an entry anywhere in a key.
        is_ambiguous = sum(name in other for other in names.values()) > 1 or any(one in name for one in listed)
        is_plain = not module._modules and all(one is not None and tensors.is_whole(one) for one in values.values())
        if is_plain and not is_ambiguous and module not in adapted:
            saved.update(values)
            frozen = (entry.name for entry in own if entry.is_parameter and not entry.tensor.requires_grad)
            entries += [name, _ADDED + name, *(f"{_FROZEN}{name}.{one}" for one in frozen)]
    return entries


def add_to_config(file: Path, entries: list[str]) -> None:
    """Extend the list in an adapter_config.json."""
    config = json_files.read(file)
    config["modules_to_save"] = list(dict.fromkeys([*(config.get("modules_to_save") or ()), *entries]))
    json_files.replace(file, json_files.dumps(config))


def added(config: Any) -> set[str]:
    """The layers in an adapter's `modules_to_save` that the user did not list."""
    listed = getattr(config, "modules_to_save", None) or ()
    return {entry.removeprefix(_ADDED) for entry in listed if entry.startswith(_ADDED)}


def unlist(config: Any, name: str) -> None:
    """Remove the entries of such a layer."""
    kept = (adapter for adapter in config.modules_to_save if adapter not in (name, _ADDED + name))
    config.modules_to_save = [one for one in kept if one.rpartition(".")[0] != _FROZEN + name] or None


def follow_configs(model: Module) -> None:
    """Older releases of PEFT also keep all adapters' entries in one set, and rename each key that contains one."""
    if isinstance(entries := vars(model).get("modules_to_save"), set):
        lists = (getattr(config, "modules_to_save", None) or () for config in model.peft_config.values())
        listed = {entry for one in lists for entry in one}
        entries -= added(model) - listed


def freeze(model: Module) -> None:
    """So that a loaded adapter trains the same tensors as before, and its optimizer's state fits."""
    endings = tuple(
        ".{0}.modules_to_save.{adapter}.{2}".format(*entry.removeprefix(_FROZEN).rpartition("."), adapter=adapter)
        for adapter, config in model.peft_config.items()
        for entry in getattr(config, "modules_to_save", None) or ()
        if entry.startswith(_FROZEN)
    )
    for path, parameter in model.named_parameters() if endings else ():
        if f".{path}".endswith(endings):
            parameter.requires_grad_(False)


def follow_active_adapter(model: Module) -> None:
    """Before PEFT 0.18 a copy is used once it is loaded, whichever adapter is active, and may stay off once it is."""
    if not any(map(added, model.peft_config.values())):
        return
    active = set(model.active_adapters)
    is_on = not any(layer.disable_adapters for layer in adapted_layers(model).values())
    for wrapper in (module for module in model.modules() if "modules_to_save" in module._modules and is_on):
        using = wrapper.active_adapter
        is_wanted = not active.isdisjoint([using] if isinstance(using, str) else using)
        if using and is_wanted == wrapper.disable_adapters:
            enable(wrapper, is_wanted)


def enable(wrapper: Module, is_wanted: bool) -> None:
    """Switch a layer's copies on or off. PEFT's method alone would also unfreeze the base's layer."""
    trainable = {weight: weight.requires_grad for weight in wrapper.original_module.parameters()}
    wrapper.enable_adapters(is_wanted)
    for parameter, requires_grad in trainable.items():
        parameter.requires_grad_(requires_grad)
