"""Up to 4.45 nothing reads `data_seed`: accelerate's sampler takes torch's initial seed."""

from __future__ import annotations

from typing import Any

from compatfix.core.record import Fix, Hook, issue
from compatfix.core.versions import Span
from compatfix.fixes.data import loaders
from compatfix.fixes.guard import deciding
from compatfix.runtime import functions, messages
from compatfix.runtime.patching import Patcher
from compatfix.runtime.protocols import Trainer

_ID = "data-seed"


def _train_dataloader(stock: Any, trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
    loader = stock(trainer, *args, **kwargs)
    with deciding(_ID):
        seed = trainer.args.data_seed
        if seed is not None and functions.is_upstream(trainer._get_train_sampler):
            for sampler in loaders.samplers(loader):
                if type(sampler).__name__ == "SeedableRandomSampler" and getattr(sampler, "initial_seed", seed) != seed:
                    sampler.initial_seed = seed
                    messages.acted(_ID, "data_seed was ignored", "it now decides the order of the rows")
    return loader


def _patch(patcher: Patcher, trainer_module: Any) -> None:
    patcher.wrap(trainer_module.Trainer, "get_train_dataloader", _train_dataloader)


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="data_seed has no effect.",
    symptom="No message is printed. Runs that differ only in data_seed are the same run.",
    remedy="Trainer's own random sampler is seeded with it, as from 4.46.",
    upstream=issue(31818),
    affects=({"transformers": Span("4.38.0", "4.46.0"), "accelerate": Span("0.27.2")},),
    bites_if=[["data-seed"]],
    hooks=(Hook("transformers.trainer", _patch),),
    changes_numbers=True,
    only_if="you set data_seed",
)
