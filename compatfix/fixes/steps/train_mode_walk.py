"""Trainer calls `model.train()` for every micro-batch, which assigns `training` on each module through `__setattr__`.

Reading the flags is far quicker. During a run the call is left out if it could change nothing: every flag is set
already, and no code but torch's own would run below the model.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from operator import attrgetter
from types import ModuleType
from typing import Any

from compatfix.core.record import Fix, Hook, source
from compatfix.core.versions import Span
from compatfix.runtime import functions
from compatfix.runtime.patching import Patcher
from compatfix.runtime.protocols import Module
from compatfix.runtime.state import process

_METHODS = attrgetter("train", "children", "named_children", "__setattr__")  # all that torch's `train` calls


def _classes_in_training_mode(model: Module) -> set[type] | None:
    """The classes of the model's modules; or None, if one needs the call: for its flag, or to choose its kernels."""
    modules = [model]
    for module in modules:
        if module is not None:
            space = module.__dict__
            if space.get("training") is not True or "train" in space or space.get("_use_kernels"):
                return None
            modules += space["_modules"].values()
    return set(map(type, modules)) - {type(None)}


def _patch(patcher: Patcher, modeling_utils: ModuleType) -> None:
    import torch

    base, plain = modeling_utils.PreTrainedModel, torch.nn.Module
    is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", None) or torch._utils.is_compiling
    torchs = _METHODS(plain)

    @functools.wraps(plain.train)
    def inherited(model: Module, /, *args: Any, **kwargs: Any) -> Any:
        return super(base, model).train(*args, **kwargs)  # a mixin may come before torch's

    def only_set_flags(classes: set[Any]) -> bool:
        pretrained = {super(base, cls).train for cls in classes if cls.train is ours}
        return pretrained <= {torchs[0]} and set(map(_METHODS, classes)) <= {torchs, (ours, *torchs[1:])}

    def train(stock: Callable[..., Any], model: Module, /, mode: bool = True) -> Any:
        if mode is True and not is_compiling() and process.runs and untouched:
            classes = _classes_in_training_mode(model)
            if classes and only_set_flags(classes):
                return model
        return stock(model, mode)

    upstreams = vars(base).get("train", inherited)
    untouched = all(functions.is_upstream(one, ("torch", "transformers")) for one in (upstreams, *torchs))
    ours = patcher.switched(upstreams, train, traced=True)
    patcher.set(base, "train", ours)


FIX = Fix(
    id="train-mode-walk",
    severity="waste",
    summary="Trainer puts every module into training mode again for every micro-batch.",
    symptom="No message is printed. The time is lost on the host, so it shows most with many modules, as with LoRA, "
    "and short steps.",
    remedy="The call is left out while every module is in training mode and none has a train() of its own.",
    upstream=source("transformers", "5.27.1", "trainer.py"),
    affects=({"transformers": Span("4.38.0")},),
    bites_if="always",
    hooks=(Hook("transformers.modeling_utils", _patch),),
)
