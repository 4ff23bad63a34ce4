"""Turns the run's record on."""

from __future__ import annotations

from types import ModuleType

from compatfix import runs
from compatfix.core.record import SERVICE, Fix, Hook, source
from compatfix.core.versions import Span
from compatfix.record import RECORD, writing
from compatfix.runtime.patching import Patcher
from compatfix.runtime.state import process


def _start(run: runs.Run) -> None:
    if not process.on_trial:
        writing.start(run)


def _patch(patcher: Patcher, trainer_module: ModuleType) -> None:
    patcher.wrap(trainer_module.Trainer, "save_model", writing.saving, takes=("output_dir",))


FIX = Fix(
    id=RECORD,
    severity="waste",
    summary="What Trainer saves does not say which faults were mended in the run.",
    symptom="Later, nobody can tell whether a checkpoint was hurt.",
    remedy="compatfix.json is written to each checkpoint and the output folder. COMPATFIX_RECORD=0 turns it off.",
    upstream=source("transformers", "5.27.1", "trainer.py"),
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["always"]],
    hooks=(Hook("transformers.trainer", _patch), *runs.subscribe(RECORD, _start)),
    kind=SERVICE,
)
