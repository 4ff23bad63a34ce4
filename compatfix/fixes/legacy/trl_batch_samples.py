"""TRL's preference trainers had a `get_batch_samples(model, batch)` before Trainer took the name for another job."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

from compatfix.core import functions, guard, messages
from compatfix.core.calls import RAISES
from compatfix.core.fix import CLASH, Fix, Hook
from compatfix.core.patching import Patcher
from compatfix.core.versions import Span
from compatfix.legacy.overrides import overrides_of, when_used


def _patch(patcher: Patcher, trainer_module: Any) -> None:
    adapted: weakref.WeakSet[type] = weakref.WeakSet()

    def either(generate: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not args or not isinstance(args[0], Iterator):
            return generate(trainer, *args, **kwargs)
        messages.helped(FIX.id, RAISES)
        with guard.users_code():
            return trainer_module.Trainer.get_batch_samples(trainer, *args, **kwargs)

    def adapt(trainer: Any) -> None:
        for owner, function in overrides_of(trainer, "get_batch_samples"):
            if owner not in adapted and list(functions.signature(function).parameters)[1:2] == ["model"]:
                adapted.add(owner)
                patcher.wrap(owner, "get_batch_samples", either)

    when_used(patcher, trainer_module.Trainer, adapt)


FIX = Fix(
    id="trl-batch-samples",
    severity="crash",
    summary="TRL's DPO, CPO, KTO and ORPO trainers crash at the first step.",
    symptom="\"'generator' object has no attribute 'generate'\".",
    errors=["generator object has no attribute generate"],
    remedy="Trainer's call reaches Trainer's get_batch_samples, and TRL's call reaches TRL's.",
    upstream="https://github.com/huggingface/trl/issues/2292",
    affects=({"trl": Span(fixed="0.12.0"), "transformers": Span("4.46.0")},),
    bites_if=[["preference-trainer"]],
    hooks=(Hook("transformers.trainer", _patch),),
    requires=("old-loss-overrides", "old-method-overrides"),
    kind=CLASH,
)
