"""trainer_state.json gained a key in 4.50. And where a release stores a model's layers in other tensors, as 5.0 does a
mixture's experts, its optimizer's state fits no other release.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from compatfix.core import gate, messages
from compatfix.core.calls import CONTRADICTS
from compatfix.core.fix import Fix, source
from compatfix.core.protocols import Trainer
from compatfix.core.versions import Span, loaded
from compatfix.errors import NewerFormatError
from compatfix.training.runs.loop import innermost

_ID = "newer-checkpoint"
_MOMENTS = ("exp_avg", "exp_avg_sq", "momentum_buffer")


def _load_from_json(stock: Callable[..., object], cls: Any, /, json_path: str) -> object:
    from compatfix.files.formats import json_files, renamed

    try:
        return stock(cls, json_path)
    except TypeError:
        state, known = json_files.read(Path(json_path)), {field.name for field in dataclasses.fields(cls)}
        if any(value for key, value in state.items() if key not in known and key not in renamed.STATE_RECORDS):
            raise
    messages.acted(_ID)
    return cls(**{key: value for key, value in state.items() if key in known})


def _refuse(checkpoint: str | None, cause: Exception | None = None) -> None:
    """If another release wrote the checkpoint."""
    from compatfix.files.formats import json_files

    file = Path(checkpoint or "", "config.json")
    version = json_files.read(file).get("transformers_version") if checkpoint and file.is_file() else None
    if version and version != loaded("transformers"):
        messages.helped(_ID, CONTRADICTS)
        raise NewerFormatError(
            f"the optimizer's state in {Path(str(checkpoint)).name} does not fit the model's tensors, and transformers "
            f"{version} saved it. If the script is the same, resume with that release, or load the weights with "
            "from_pretrained and start a new optimizer."
        ) from cause


def _fits(optimizer: Any) -> bool:
    """torch checks only the number of tensors."""
    if not type(optimizer).__module__.startswith("torch.optim."):
        return True
    moments = ((weight, state.get(name)) for weight, state in optimizer.state.items() for name in _MOMENTS)
    return all(moment is None or moment.shape == weight.shape for weight, moment in moments)


def _load_optimizer(stock: Callable[..., None], trainer: Trainer, /, checkpoint: str | None) -> None:
    try:
        stock(trainer, checkpoint)
    except ValueError as error:
        if "parameter group" in str(error):
            _refuse(checkpoint, error)
        raise
    if checkpoint and not _fits(innermost(trainer.optimizer)):
        _refuse(checkpoint)


FIX = Fix(
    id=_ID,
    severity="crash",
    summary="A checkpoint of another release cannot be resumed, with an error that does not say why.",
    symptom='"TrainerState.__init__() got an unexpected keyword argument \'best_global_step\'" before 4.50, or "a '
    "parameter group that doesn't match the size of optimizer's group\".",
    errors=["TrainerState.__init__() got an unexpected keyword argument"],
    remedy="The newer key is skipped. If the optimizer's state does not fit, the error names its release.",
    upstream=source("transformers", "4.50.0", "trainer_callback.py"),
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["resumed", "saved-by-later"]],
    hooks=(
        gate.around("transformers.trainer:TrainerState.load_from_json", _load_from_json, takes=("json_path",)),
        gate.around(
            "transformers.trainer:Trainer._load_optimizer_and_scheduler", _load_optimizer, takes=("checkpoint",)
        ),
    ),
    only_if="you resume a checkpoint that another release has saved",
)
