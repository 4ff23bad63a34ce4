"""Up to 4.45 nothing reads `data_seed`: accelerate's sampler takes torch's initial seed."""

from __future__ import annotations

from compatfix.core.record import Fix, issue
from compatfix.core.versions import Span
from compatfix.runs import loaders, train_loader
from compatfix.runtime import functions, messages

_ID = "data-seed"


def _seed(made: train_loader.TrainLoader) -> None:
    seed = made.trainer.args.data_seed
    if seed is not None and functions.is_upstream(made.trainer._get_train_sampler):
        for sampler in loaders.samplers(made.loader):
            if type(sampler).__name__ == "SeedableRandomSampler" and getattr(sampler, "initial_seed", seed) != seed:
                sampler.initial_seed = seed
                messages.acted(_ID, "data_seed was ignored", "it now decides the order of the examples")


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="data_seed has no effect.",
    symptom="No message is printed. Runs that differ only in data_seed are the same run.",
    remedy="Trainer's own random sampler is seeded with it, as from 4.46.",
    upstream=issue(31818),
    affects=({"transformers": Span("4.38.0", "4.46.0"), "accelerate": Span("0.27.2")},),
    bites_if=[["data-seed"]],
    hooks=train_loader.MADE.add(_ID, _seed, train_loader.HOOK),
    changes_numbers=True,
    only_if="you set data_seed",
)
