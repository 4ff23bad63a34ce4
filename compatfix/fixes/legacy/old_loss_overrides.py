"""Overrides of `compute_loss` and `training_step` from before 4.46 do not take `num_items_in_batch`.

Dropping the argument is half of it. Such a `compute_loss` returns a micro-batch mean, and such a `training_step`
counts on `accelerator.backward` to divide by the accumulation steps.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from compatfix.core.fix import OLD_CODE, Fix, Hook, issue
from compatfix.core.patching import Patcher
from compatfix.core.versions import Span, loaded_in
from compatfix.legacy.overrides import Added, install
from compatfix.training import runs
from compatfix.training.scaling import ACCUMULATION, COUNT


def _as_a_mean(trainer: Any) -> AbstractContextManager[Any] | None:
    training = runs.state_of(trainer).scaler
    if training is not None and ACCUMULATION in training.parts:
        training.old_signature = True
    elif trainer.model.training and trainer.args.gradient_accumulation_steps > 1:
        return None  # nothing would divide the mean: better the crash than a silently wrong scale
    return nullcontext()


def _with_dividing_backward(trainer: Any) -> AbstractContextManager[Any] | None:
    return _as_a_mean(trainer) and _dividing(trainer.accelerator, trainer.args.gradient_accumulation_steps)


@contextmanager
def _dividing(accelerator: Any, steps: int) -> Iterator[None]:
    before, accelerator.gradient_accumulation_steps = accelerator.gradient_accumulation_steps, steps
    try:
        yield
    finally:
        accelerator.gradient_accumulation_steps = before


def _patch(patcher: Patcher, trainer_module: Any) -> None:
    table = (
        Added("compute_loss", COUNT, "4.46.0", _as_a_mean),
        Added("training_step", COUNT, "4.46.0", _with_dividing_backward),
    )
    install(patcher, trainer_module.Trainer, table)
    if loaded_in("transformers", Span("5.0.0")):
        patcher.set(trainer_module.Trainer, "use_apex", False)  # every copy of the old training_step reads it


FIX = Fix(
    id="old-loss-overrides",
    severity="crash",
    summary="A compute_loss or training_step override written before 4.46 raises a TypeError.",
    symptom='"compute_loss() got an unexpected keyword argument \'num_items_in_batch\'", or "training_step() takes 3 '
    'positional arguments but 4 were given". On 4.47.0 and 4.48.0 it can run, with the loss multiplied instead.',
    errors=[
        "compute_loss() got an unexpected keyword argument num_items_in_batch",
        "training_step() takes 3 positional arguments",
    ],
    remedy="The override is called with its old arguments, and its loss is treated as the mean over one micro-batch.",
    upstream=issue(36331),
    affects=({"transformers": Span("4.46.0")},),
    bites_if=[["old-code"]],
    hooks=(Hook("transformers.trainer", _patch),),
    requires=(ACCUMULATION,),
    kind=OLD_CODE,
)
