"""Reads from a trainer the plain facts that `plan` takes."""

from __future__ import annotations

import math

from compatfix.core import compiled
from compatfix.core.protocols import Trainer
from compatfix.core.state import process
from compatfix.core.versions import Span, loaded_in
from compatfix.training.resuming.plan import Schedule, Setup


def _examples(trainer: Trainer) -> int | None:
    from transformers.trainer_utils import has_length

    return len(trainer.train_dataset) if has_length(trainer.train_dataset) else None


def schedule(trainer: Trainer) -> Schedule:
    """When it saves."""
    args, examples = trainer.args, _examples(trainer)
    every = int(args.save_steps) if args.save_strategy == "steps" and args.save_steps >= 1 else None
    first = every
    if args.save_strategy == "epoch" and examples:
        batches = math.ceil(examples / (args.train_batch_size * args.world_size))
        first = math.ceil(batches / args.gradient_accumulation_steps)
    return Schedule(args.save_strategy != "no", first, every, args.max_steps if args.max_steps > 0 else None)


def setup(trainer: Trainer) -> Setup:
    """Its model and its data."""
    args, model = trainer.args, trainer.model
    return Setup(
        fixes=frozenset(process.applied),
        is_sharded=trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled,
        is_compiled=compiled.has_wrappers(model) and hasattr(compiled.inner(model), "save_pretrained"),
        adapters=tuple(model.peft_config) if hasattr(model, "peft_config") else None,
        skips_data=not args.ignore_data_skip,
        batch_size=None if args.auto_find_batch_size else args.train_batch_size,
        keeps_batch_size=loaded_in("transformers", Span(fixed="5.2.0")),
        batches_a_step=args.gradient_accumulation_steps * args.world_size,
        accumulation=args.gradient_accumulation_steps,
        examples=_examples(trainer),
    )
