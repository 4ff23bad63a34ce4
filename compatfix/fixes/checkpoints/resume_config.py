"""To compare versions, Trainer reads a checkpoint's config with the base class, which validates what it cannot know."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from compatfix.core.record import Fix, Hook, source
from compatfix.core.versions import Span
from compatfix.runtime import messages
from compatfix.runtime.patching import Patcher
from compatfix.runtime.protocols import Trainer

_ID = "resume-config"
_resuming: ContextVar[bool] = ContextVar("resuming", default=False)


@contextmanager
def _loading(trainer: Trainer) -> Iterator[None]:
    token = _resuming.set(True)
    try:
        yield
    finally:
        _resuming.reset(token)


def _patch(patcher: Patcher, trainer_module: Any) -> None:
    base = trainer_module.PreTrainedConfig

    def from_json_file(stock: Any, cls: type, /, json_file: str) -> Any:
        try:
            return stock(cls, json_file)
        except Exception:
            if cls is not base or not _resuming.get():
                raise
        with open(json_file, encoding="utf-8") as file:  # a file that is really broken raises here
            version = json.load(file).get("transformers_version")
        messages.acted(_ID)
        return base(transformers_version=version)

    patcher.wrap(base, "from_json_file", from_json_file, takes=("json_file",))
    patcher.around(trainer_module.Trainer, "_load_from_checkpoint", _loading)


FIX = Fix(
    id=_ID,
    severity="crash",
    summary="A checkpoint cannot be resumed, because Trainer rejects the model's own config.",
    symptom='"StrictDataclassClassValidationError", with "The `layer_types` entries must be in".',
    errors=["StrictDataclassClassValidationError", "The layer_types entries must be in"],
    remedy="Where the base class rejects the config, Trainer gets only the version, which is all that it reads.",
    upstream=source("transformers", "5.27.1", "trainer.py"),
    affects=({"transformers": Span("5.4.0")},),
    bites_if=[["resumed", "own-layer-types"]],
    hooks=(Hook("transformers.trainer", _patch),),
    only_if="the model has layer types of its own, as DeepseekV4 and Dory have",
)
