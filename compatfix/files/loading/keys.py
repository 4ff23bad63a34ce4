"""Matches saved tensor names to a model's, where they differ only by wrappers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

# The parts of a name that DDP, torch.compile, FSDP, activation checkpointing and PEFT add.
WRAPPERS = frozenset(
    {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "base_model", "base_layer"}
)
_BACKBONES = frozenset({"model", "vision_model"})  # which a head, or another release, puts around the same layers

Shapes = Mapping[str, tuple[int, ...]]


def fit(saved: Shapes, expected: Shapes, ignoring: Iterable[str] = ()) -> dict[str, str]:
    """By saved name, the expected one: where the two are the same without those parts, and no third one is."""
    dropped = {*WRAPPERS, *_BACKBONES, *ignoring}

    def unique(names: Iterable[str]) -> dict[tuple[str, ...], str]:
        cores = {name: tuple(part for part in name.split(".") if part not in dropped) for name in names}
        counts = Counter(cores.values())
        return {core: name for name, core in cores.items() if counts[core] == 1}

    places = unique(expected)
    pairs = ((name, places[core]) for core, name in unique(saved).items() if core in places)
    return {name: place for name, place in pairs if saved[name] == expected[place]}


def shapes(tensors: Mapping[str, object]) -> dict[str, tuple[int, ...]]:
    """Of the tensors in a state dict."""
    return {name: tuple(one.shape) for name, one in tensors.items() if hasattr(one, "shape")}
