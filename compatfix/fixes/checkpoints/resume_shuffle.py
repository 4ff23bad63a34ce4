"""Length grouping, and the plain random sampler, shuffle with the global random state at the start of an epoch. A
checkpoint has only the state at its own step, so a resume in the middle of a later epoch draws another order.

The first epoch is left as it is: it starts from `seed` in both runs, and checkpoints on disk rely on that order.
"""

from __future__ import annotations

import sys
from typing import Any
from weakref import WeakKeyDictionary

from compatfix.core.record import Fix, Hook
from compatfix.core.versions import Span
from compatfix.fixes.data import loaders
from compatfix.fixes.guard import deciding
from compatfix.runtime import messages
from compatfix.runtime.patching import Patcher
from compatfix.runtime.protocols import Trainer

_ID = "resume-shuffle"
_SHUFFLING = ("LengthGroupedSampler", "RandomSampler")

# For each sampler that Trainer made itself: the seed of its run, and the generator that it gets.
_seeded: WeakKeyDictionary[Any, tuple[int, Any]] = WeakKeyDictionary()


def _train_sampler(stock: Any, trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
    sampler = stock(trainer, *args, **kwargs)
    with deciding(_ID):
        if type(sampler).__name__ in _SHUFFLING and sampler.generator is None:
            seed = trainer.args.seed if trainer.args.data_seed is None else trainer.args.data_seed
            _seeded[sampler] = seed, sys.modules["torch"].Generator()
    return sampler


def _set_epoch(stock: Any, loader: Any, /, epoch: int) -> None:
    stock(loader, epoch)
    with deciding(_ID):
        inside = loaders.samplers(loader) if epoch and _seeded else []
        for sampler in (one for one in inside if type(one).__name__ in _SHUFFLING and one in _seeded):
            seed, generator = _seeded[sampler]
            if sampler.generator is None or sampler.generator is generator:
                sampler.generator = generator.manual_seed(seed + epoch)
                messages.acted(_ID)


def _patch_trainer(patcher: Patcher, trainer_module: Any) -> None:
    patcher.wrap(trainer_module.Trainer, "_get_train_sampler", _train_sampler)


def _patch_loaders(patcher: Patcher, data_loader: Any) -> None:
    for loader_class in (data_loader.DataLoaderShard, data_loader.DataLoaderDispatcher):
        patcher.wrap(loader_class, "set_epoch", _set_epoch, takes=("epoch",))


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="Under length grouping, a resume in the middle of a later epoch draws other batches.",
    symptom="No message is printed. In the resumed epoch some samples are seen twice and others never.",
    remedy="From the second epoch on, Trainer's own sampler shuffles by the seed and the epoch.",
    upstream="https://github.com/huggingface/accelerate/issues/2823",
    affects=({"transformers": Span("4.38.0"), "accelerate": Span("0.24.0")},),
    bites_if=[["resumed-within-later-epoch", "global-shuffle"]],
    hooks=(Hook("transformers.trainer", _patch_trainer), Hook("accelerate.data_loader", _patch_loaders)),
    changes_numbers=True,
    only_if="you group by length or turn use_seedable_sampler off",
)
