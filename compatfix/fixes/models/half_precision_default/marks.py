"""Which models are in a half precision that nobody chose."""

from __future__ import annotations

import weakref

from compatfix.core import models
from compatfix.core.protocols import Module

ID = "half-precision-default"
MARK = models.WITHOUT_DTYPE
alive: weakref.WeakSet[Module] = weakref.WeakSet()  # those that have it, copies included


def put(model: Module, is_unnamed: bool) -> None:
    """On the model and its parts."""
    for part in models.pretrained_parts(model):
        vars(part)[MARK] = is_unnamed
        alive.add(part)


def unnamed_in(model: Module) -> list[Module]:
    """The parts that were loaded without a dtype, outermost first."""
    return [part for part in model.modules() if vars(part).get(MARK)]


def weights(is_unnamed: bool) -> set[int]:
    """The ids of the parameters of the models with this mark."""
    return {id(weight) for model in alive if vars(model).get(MARK) is is_unnamed for weight in model.parameters()}
