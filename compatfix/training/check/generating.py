"""For a trainer that writes its own batches, as GRPO does. They are generated and scored once, for every trial step."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from compatfix.training.check.preserving import keep_loader, preserved, reseed
from compatfix.training.check.sample import IN_THIS_PROCESS, CannotTell, rows_of
from compatfix.training.scaling import COUNT


def generates(trainer: Any) -> bool:
    """Whether the trainer's loader gives prompts, which it completes itself."""
    return hasattr(trainer, "_generate_and_score_completions")


def take(trainer: Any, parts: int, rows: int) -> tuple[Any, list[Any]]:
    """As `sample.take`. Where there are advantages, it takes the largest, since one of zero has no gradient."""
    with preserved(trainer, **IN_THIS_PROCESS), ExitStack() as stack:
        reseed(0)
        loader = trainer.get_train_dataloader()
        keep_loader(stack, loader)
        trainer.model.train()
        generated = trainer._generate_and_score_completions(next(iter(loader)))
    advantages, total, made = generated.get("advantages"), parts * rows, len(generated["completion_mask"])
    if made < total:
        raise CannotTell(f"the first prompts gave {made} completions, and the check needs {total}.")
    if advantages is not None and not advantages.any():
        raise CannotTell("the completions of the first prompts all got the same reward, so there is no gradient.")
    chosen = slice(total) if advantages is None else advantages.abs().argsort(descending=True)[:total]
    whole = rows_of(generated, made, chosen)
    if COUNT in whole:  # the tokens of one step, over all ranks
        whole[COUNT] = trainer.accelerator.gather(whole["completion_mask"].sum()).sum()
    return whole, [rows_of(whole, total, slice(start, start + rows)) for start in range(0, total, rows)]


def as_generated(trainer: Any, steps: int) -> None:
    """Have the trainer take a step's micro-batches as they are. `preserved` undoes this."""
    if generates(trainer):
        trainer._prepare_inputs, trainer.args.steps_per_generation = lambda batch: batch, steps
