"""`merge_and_unload` adds an adapter to bfloat16 weights, which keep only a part of a small update."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from compatfix.core import messages
from compatfix.core.patching import intercept
from compatfix.core.protocols import Module
from compatfix.core.tensors import is_whole
from compatfix.fixes.models.half_precision_default import marks, rounding


def _merge(base: Module, number: int, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """One layer's merge, in float32. It may give the layer new parameters."""
    halves = {name: weight for name, weight in base.named_parameters() if weight.dtype == torch.bfloat16}
    if not all(map(is_whole, halves.values())):
        return stock(*args, **kwargs)
    for weight in halves.values():
        weight.data = weight.data.float()
    try:
        return stock(*args, **kwargs)
    finally:
        now = dict(base.named_parameters())
        for place, (name, weight) in enumerate(halves.items()):
            for held in {weight, now.get(name, weight)}:
                held.data = rounding.rounded(held.data.float(), (number, place))
            messages.acted(marks.ID)


@contextmanager
def stochastically(tuner: Module) -> Iterator[None]:
    """A block in which the layers of such a model merge so."""
    layer_class = sys.modules["peft.tuners.tuners_utils"].BaseTunerLayer
    layers = (layer for part in marks.unnamed_in(tuner) for layer in part.modules() if isinstance(layer, layer_class))
    with ExitStack() as stack:
        for number, layer in enumerate(dict.fromkeys(layers)):
            stack.enter_context(intercept(layer, "merge", partial(_merge, layer.get_base_layer(), number)))
        yield
