"""Turns the run's record on."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from compatfix.core.record import SERVICE, Fix, Hook, source
from compatfix.core.versions import Span
from compatfix.runtime import runs
from compatfix.runtime.patching import Patcher
from compatfix.runtime.state import process
from compatfix.watch import RECORD


def _start(run: runs.Run) -> None:
    from compatfix.watch import record

    if not process.on_trial:
        record.start(run)


def _save_model(*args: Any, **kwargs: Any) -> Any:
    from compatfix.watch import record

    return record.saving(*args, **kwargs)


def _patch(patcher: Patcher, trainer_module: ModuleType) -> None:
    patcher.wrap(trainer_module.Trainer, "save_model", _save_model, takes=("output_dir",))


FIX = Fix(
    id=RECORD,
    severity="waste",
    summary="What Trainer saves does not say which faults were mended in the run.",
    symptom="Later, nobody can tell whether a checkpoint was hurt.",
    remedy="compatfix.json is written to each checkpoint and the output folder. COMPATFIX_RECORD=0 turns it off.",
    upstream=source("transformers", "5.27.1", "trainer.py"),
    affects=({"transformers": Span("4.38.0")},),
    bites_if="always",
    hooks=(Hook("transformers.trainer", _patch), *runs.subscribe(RECORD, _start)),
    kind=SERVICE,
)
