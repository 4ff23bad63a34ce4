"""For `total_flos`, Trainer asks the model for its number of parameters at every micro-batch.

The model walks its whole tree twice to answer, and builds every name. During a run the answer is kept for as long as
the tree holds the same modules and parameters, of the same sizes, which is far quicker to see.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain
from operator import is_
from typing import Any

from compatfix.core import gate, messages, models
from compatfix.core.calls import SAME_RESULT
from compatfix.core.fix import TRAINING, Fix, source
from compatfix.core.protocols import Module
from compatfix.core.versions import Span
from compatfix.training import runs

_ID = "flops-count"


class _Tree:
    """What a model's number of parameters is made from."""

    def __init__(self, model: Module) -> None:
        import torch

        # Views, which follow any later change to a module's children or parameters.
        views = [members.values() for module in model.modules() for members in (module._modules, module._parameters)]
        self._views, self._empty = [view for view in views if view], [view for view in views if not view]
        self._members = list(chain.from_iterable(self._views))
        self._weights = [one for one in self._members if isinstance(one, torch.Tensor)]
        self._numel = torch.Tensor.numel
        self._sizes = list(map(self._numel, self._weights))

    def is_unchanged(self) -> bool:
        members = list(chain.from_iterable(self._views))
        same = not any(self._empty) and len(members) == len(self._members) and all(map(is_, members, self._members))
        return same and list(map(self._numel, self._weights)) == self._sizes


def _start(run: runs.Run) -> None:
    run.keep(models.unwrap(run.trainer.model), parameter_count={})


def _num_parameters(stock: Callable[..., int], model: Module, /, *args: Any, **kwargs: Any) -> int:
    kept = runs.state_of(model).parameter_count
    if kept is None or args or kwargs != {"exclude_embeddings": True}:
        return stock(model, *args, **kwargs)
    if not kept or not kept["tree"].is_unchanged():
        kept.update(number=stock(model, **kwargs), tree=_Tree(model))
        messages.helped(_ID, SAME_RESULT)
    return kept["number"]  # type: ignore[no-any-return]


_COUNT = "transformers.modeling_utils:ModuleUtilsMixin.num_parameters"


FIX = Fix(
    id=_ID,
    severity="waste",
    summary="Trainer walks the whole model twice for every micro-batch, only to count FLOPs.",
    symptom="No message is printed. The time is lost on the host, so it shows most with many modules, as with LoRA, "
    "and short steps.",
    remedy="The number of parameters is counted again only when the model has changed. total_flos stays the same.",
    upstream=source("transformers", "5.27.1", "trainer.py"),
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["always"]],
    hooks=(
        *runs.subscribe(_start),
        gate.around(_COUNT, _num_parameters, when=TRAINING, takes=("exclude_embeddings",)),
    ),
)
