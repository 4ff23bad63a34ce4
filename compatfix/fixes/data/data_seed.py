"""Up to 4.45 nothing reads `data_seed`: accelerate's sampler takes torch's initial seed."""

from __future__ import annotations

from compatfix.core import functions, gate
from compatfix.core.calls import CONTRADICTS, Call, Edit
from compatfix.core.fix import Fix, issue
from compatfix.core.versions import Span
from compatfix.training.runs import loaders

_ID = "data-seed"


def _seed(call: Call) -> Edit | None:
    seed = call.instance.args.data_seed
    if seed is None or not functions.is_upstream(call.instance._get_train_sampler):
        return None
    seeded = [sampler for sampler in loaders.samplers(call.result) if type(sampler).__name__ == "SeedableRandomSampler"]
    wrong = [(sampler, "initial_seed", seed) for sampler in seeded if getattr(sampler, "initial_seed", seed) != seed]
    was, now = "data_seed was ignored", "it now decides the order of the examples"
    return Edit(CONTRADICTS, was, now, assign=wrong) if wrong else None


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="data_seed has no effect.",
    symptom="No message is printed. Runs that differ only in data_seed are the same run.",
    remedy="Trainer's own random sampler is seeded with it, as from 4.46.",
    upstream=issue(31818),
    affects=({"transformers": Span("4.38.0", "4.46.0"), "accelerate": Span("0.27.2")},),
    bites_if=[["data-seed"]],
    hooks=(gate.after("transformers.trainer:Trainer.get_train_dataloader", _seed),),
    changes_numbers=True,
    only_if="you set data_seed",
)
