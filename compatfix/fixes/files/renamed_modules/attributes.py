"""Answers for a model's old children, such as CLIP's `text_model` and ViT's `encoder`."""

from __future__ import annotations

import sys

from compatfix.core import introspection, messages
from compatfix.core.calls import RAISES
from compatfix.core.patching import Patcher
from compatfix.core.protocols import Module
from compatfix.files.formats import modules
from compatfix.files.loading import renames


def _former_children(model: Module) -> dict[str, Module]:
    """By its old path, each module that has moved, up to two levels down."""
    within = [("", rules)] if (rules := renames.rules_of(model)) else []
    inner = (
        (f"{name}.{other}", part) for name, child in model.named_children() for other, part in child.named_children()
    )
    return {modules.oldest(f"{path}.", within)[:-1]: part for path, part in (*inner, *model.named_children())}


class _Former:
    """Only a plain read gets it, so code that tells the releases apart by `hasattr` stays right."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, model: Module | None, owner: type | None = None) -> Module:
        torch = sys.modules["torch"]
        if (
            model is None
            or self.name in model._modules
            or not (torch.compiler.is_compiling() or introspection.would_raise())
        ):
            raise AttributeError(self.name)  # torch's own lookup follows
        former = _former_children(model)
        parts = {path.partition(".")[2]: part for path, part in former.items() if path.partition(".")[0] == self.name}
        messages.helped("renamed-modules", RAISES)
        if all(f"{self.name}.{name}" in former for name in model._modules):
            return model
        return parts.get("") or torch.nn.ModuleDict({name: part for name, part in parts.items() if "." not in name})


def _listed(model: Module) -> list[str]:
    """Code that walks `dir` reads each name with `getattr`."""
    former = {name for cls in type(model).__mro__ for name, member in vars(cls).items() if isinstance(member, _Former)}
    return [
        name for name in sys.modules["torch"].nn.Module.__dir__(model) if name not in former or name in model._modules
    ]


def adapt(patcher: Patcher, seen: set[type], model: Module) -> None:
    """After a model's `post_init`, once for each of upstream's classes."""
    cls = type(model)
    if cls.__module__.startswith("transformers.") and renames.rules_of(model) and cls not in seen:
        seen.add(cls)
        for name in {path.partition(".")[0] for path in _former_children(model)}:
            if not hasattr(model, name):
                patcher.set(cls, name, _Former(name))
                patcher.set(cls, "__dir__", _listed)
