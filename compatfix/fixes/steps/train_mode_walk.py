"""Trainer calls `model.train()` for every micro-batch, which assigns `training` on each module through `__setattr__`.

Reading the flags is far quicker. During a run the call is left out if it could change nothing: every flag is set
already, and no code but torch's own would run below the model.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from compatfix.core import functions, messages
from compatfix.core.calls import SAME_RESULT
from compatfix.core.fix import TRAINING, Fix, Hook, source
from compatfix.core.patching import Patcher
from compatfix.core.protocols import Module
from compatfix.core.state import process
from compatfix.core.versions import Span
from compatfix.training import runs


def _classes_in_training_mode(model: Module) -> set[Any] | None:
    """The classes of the model's modules; or None, if one needs the call: for its flag, or to choose its kernels."""
    modules, seen = [model], set()
    for module in modules:
        if module is None:
            continue
        space = module.__dict__
        if space.get("training") is not True or "train" in space or space.get("_use_kernels"):
            return None
        if (children := space["_modules"]) and id(module) not in seen:  # a module may hold its parent
            seen.add(id(module))
            modules += children.values()
    return set(map(type, modules)) - {type(None)}


def _patch(patcher: Patcher, modeling_utils: ModuleType) -> None:
    import torch

    base, plain = modeling_utils.PreTrainedModel, torch.nn.Module
    is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", None) or torch._utils.is_compiling
    torchs = plain.train, plain.children, plain.named_children, plain.__setattr__  # `train`, and all that it calls

    @functools.wraps(plain.train)
    def inherited(model: Module, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(model, base):
            return super(base, model).train(*args, **kwargs)  # a mixin may come before torch's
        return plain.train(model, *args, **kwargs)

    inherited.__module__, inherited.__qualname__ = base.__module__, f"{base.__name__}.train"  # where pickle looks

    def only_set_flags(classes: set[Any]) -> bool:
        """By identity, since a proxy around a method equals it."""
        sets_mode, children, named_children, assigns = torchs
        for cls in classes:
            if cls.children is not children or cls.named_children is not named_children:
                return False
            own = super(base, cls).train if cls.train is ours and issubclass(cls, base) else cls.train
            if own is not sets_mode or cls.__setattr__ is not assigns:
                return False
        return True

    def train(stock: Callable[..., Any], model: Module, /, *args: Any, **kwargs: Any) -> Any:
        to_training = not kwargs and (not args or (len(args) == 1 and args[0] is True))
        if to_training and not is_compiling() and process.running and untouched:
            classes = _classes_in_training_mode(model)
            if classes and only_set_flags(classes):
                messages.helped(FIX.id, SAME_RESULT)
                return model
        return stock(model, *args, **kwargs)

    upstreams = vars(base).get("train", inherited)
    untouched = all(
        type(one) is FunctionType and functions.is_upstream(one, ("torch", "transformers"))
        for one in (upstreams, *torchs)
    )
    ours = patcher.switched(upstreams, train, traced=True)
    patcher.set(base, "train", ours)


FIX = Fix(
    id="train-mode-walk",
    severity="waste",
    summary="Trainer puts every module into training mode again for every micro-batch.",
    symptom="No message is printed. The time is lost on the host, so it shows most with many modules, as with LoRA, "
    "and short steps.",
    remedy="The call is skipped while every module is in training mode and none has a train() of its own.",
    upstream=source("transformers", "5.27.1", "trainer.py"),
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["always"]],
    hooks=(Hook("transformers.modeling_utils", _patch, when=TRAINING), runs.HOOK),
)
