"""The names that a model's modules and tensors have on other releases. The table is `formats/modules`."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterable

from compatfix.core.protocols import Module
from compatfix.files.formats import modules


def scopes(model: Module) -> list[tuple[str, modules.Rules]]:
    """Those of upstream's models within this module. A user's subclass counts as the class that it extends."""
    base, found = sys.modules["transformers.modeling_utils"].PreTrainedModel, list[tuple[str, modules.Rules]]()
    for path, part in model.named_modules():
        if isinstance(part, base) and (rules := rules_of(part)):
            start = f"{path}." if path else ""
            if not any(rules is outer and start.startswith(earlier) for earlier, outer in found):
                found.append((start, rules))
    return found


def rules_of(model: Module) -> modules.Rules | None:
    """Of this model itself."""
    cls = next((cls for cls in type(model).__mro__ if cls.__module__.startswith("transformers.models.")), None)
    return modules.rules_for(cls.__name__, getattr(model.config, "model_type", "")) if cls else None


def places(saved: Iterable[str], own: Iterable[str], within: modules.Scopes) -> dict[str, str]:
    """For each saved name that is not one of the model's, the one that it stands for, unless that was saved too."""
    saved, own = set(saved), set(own)
    if not within or saved <= own:
        return {}
    missing = {modules.newest(name, within): name for name in own - saved}
    found = {name: missing.get(modules.newest(name, within)) for name in saved - own}
    counts = Counter(found.values())
    return {name: place for name, place in found.items() if place and counts[place] == 1}


def other_names(path: str, within: modules.Scopes) -> set[str]:
    """Of a module."""
    return {rename(f"{path}.", within).removesuffix(".") for rename in (modules.oldest, modules.newest)} - {path}
