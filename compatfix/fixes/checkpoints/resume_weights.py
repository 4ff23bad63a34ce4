"""Saving writes a model's hub key names, and Trainer loads them back unconverted and non-strictly.

Upstream still finds, checks and reads the files. Only what it passes to `load_state_dict` is converted.
"""

from __future__ import annotations

from types import ModuleType

from compatfix.core.fix import Fix, Hook, issue
from compatfix.core.guard import stand_aside
from compatfix.core.patching import Patcher
from compatfix.core.versions import Span
from compatfix.training import resuming, runs


def _start(run: runs.Run) -> None:
    if run.trainer.is_fsdp_enabled or run.trainer.is_deepspeed_enabled:
        stand_aside([FIX.id], "FSDP and DeepSpeed load their own checkpoints correctly", quietly=True)


def _check(patcher: Patcher, trainer_module: ModuleType) -> None:
    from compatfix.files.loading.conversion import check_upstream

    check_upstream(trainer_module.Trainer)


FIX = Fix(
    id=resuming.WEIGHTS,
    severity="lost-work",
    summary="resume_from_checkpoint and load_best_model_at_end do not restore the trained weights of some models.",
    symptom='At most a warning, "There were missing keys in the checkpoint model loaded", and training goes on from '
    "the initial weights. Vision-language models from 4.52.4, mixtures of experts from 5.0, and later ViT and "
    "others. The warning is harmless if it names only tied weights, such as lm_head.weight or "
    "cls.predictions.decoder.",
    errors=["There were missing keys in the checkpoint model loaded"],
    remedy="Keys and tensors are converted as from_pretrained converts them. If a saved tensor still matches no "
    "parameter and a trainable one has no value, the run stops with an error that names them. What is saved "
    "does not change.",
    upstream=issue(43701),
    affects=({"transformers": Span("4.52.4")},),
    bites_if=[["resumed", "renamed-weights"], ["best-model-loaded", "renamed-weights"]],
    hooks=(Hook("transformers.trainer", _check), *resuming.HOOKS, *runs.subscribe(_start)),
    changes_numbers=True,
    only_if="you resume or load the best model, and the checkpoint's keys differ from the model's parameter names",
)
