"""Lets `load_state_dict` take another release's keys, also where the model is a part of the user's own module."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import suppress

from compatfix.core.calls import ABSENT, CONTRADICTS, Call, Edit
from compatfix.core.protocols import Module, Tensor
from compatfix.files import loading
from compatfix.files.formats import modules
from compatfix.files.loading import renames


def _has_place(model: Module, name: str) -> bool:
    *path, last = name.split(".")
    for step in path:
        if model._modules.get(step) is None:
            return False
        model = model._modules[step]
    return last in model._parameters or last in model._buffers


def _fused(
    model: Module, strays: dict[str, Tensor], own: dict[str, Tensor]
) -> Iterator[tuple[list[str], dict[str, Tensor]]]:
    """The parts that upstream's conversion joins, with the result."""
    if "transformers.core_model_loading" not in sys.modules:
        return
    from compatfix.files.loading import conversion

    converting = conversion.for_model(model, own, os.devnull)
    parts = [name for name, tensor in strays.items() if converting.place(name, tensor) is None]
    with suppress(RuntimeError):  # some experts are absent, or of another size
        yield parts, {name: tensor for group in converting.merged() for name, tensor in group.items()}


def _unstacked(strays: dict[str, Tensor], within: modules.Scopes) -> dict[str, tuple[str, Tensor]]:
    """For a release that keeps each expert apart: by a part's name, the saved tensor that it is from, and its value."""
    parts = {}
    for ending, spellings in (pair for _, rules in within for pair in rules.stacked.items()):
        for name in (name for name in strays if name.endswith(ending) and strays[name].ndim == 3):
            for spelling, half in zip(spellings, strays[name].chunk(len(spellings), dim=1)):
                for number, expert in enumerate(half):
                    parts[name.removesuffix(ending) + spelling.replace("*", str(number))] = name, expert
    return parts


def rename_keys(call: Call) -> Edit | None:
    """Before a model's `_load_from_state_dict`, whose dict torch goes on to give the model's layers."""
    model, state, start = call.instance, call["state_dict"], call["prefix"]
    if loading.current() or not renames.rules_of(model):
        return None
    given = {key[len(start) :]: tensor for key, tensor in state.items() if key.startswith(start)}
    if not (strays := {name: tensor for name, tensor in given.items() if not _has_place(model, name)}):
        return None
    own, within = model.state_dict(), renames.scopes(model)
    sources = {**{name: (name, tensor) for name, tensor in strays.items()}, **_unstacked(strays, within)}
    places = renames.places([*given, *sources], own, within)
    moved = {place: sources[name][1] for name, place in places.items()}
    moved |= {name: sources[name][1] for name in sources.keys() & own.keys() - given.keys()}
    used = {sources[name][0] for name in sources if name in places or name in moved}
    if any(rules.stacked for _, rules in within):
        for parts, joined in _fused(model, {name: strays[name] for name in strays.keys() - used}, own):
            if all(name not in given and own[name].shape == tensor.shape for name, tensor in joined.items()):
                moved, used = moved | joined, used | set(parts)
    if not moved:
        return None
    assign = [
        *((state, start + name, ABSENT) for name in used),
        *((state, start + name, moved[name]) for name in moved),
    ]
    was = f"{len(used)} keys of a state dict have another release's names, such as {min(used)}"
    return Edit(CONTRADICTS, was, "they are now loaded", assign=assign)
