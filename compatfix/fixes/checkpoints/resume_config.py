"""To compare versions, Trainer reads a checkpoint's config with the base class, which validates what it cannot know."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

from compatfix.core import messages
from compatfix.core.calls import Call
from compatfix.core.fix import Fix, source
from compatfix.core.patching import Patcher
from compatfix.core.versions import Span
from compatfix.training import resuming

_ID = "resume-config"


def _read_only_the_version(resume: Call) -> None:
    base = sys.modules["transformers.trainer"].PreTrainedConfig

    def from_json_file(stock: Any, cls: type, /, json_file: str) -> Any:
        try:
            return stock(cls, json_file)
        except Exception:
            if cls is not base:
                raise
        version = json.loads(Path(json_file).read_bytes()).get("transformers_version")  # a broken file raises here
        messages.acted(_ID)
        return base(transformers_version=version)

    resume.cleanup.callback((patcher := Patcher()).undo)
    patcher.wrap(base, "from_json_file", from_json_file, takes=("json_file",))


FIX = Fix(
    id=_ID,
    severity="crash",
    summary="A checkpoint cannot be resumed, because Trainer rejects the model's own config.",
    symptom='"StrictDataclassClassValidationError", with "The `layer_types` entries must be in".',
    errors=["StrictDataclassClassValidationError", "The layer_types entries must be in"],
    remedy="Trainer then gets only the config's transformers version, which is all that it reads.",
    upstream=source("transformers", "5.27.1", "trainer.py"),
    affects=({"transformers": Span("5.4.0")},),
    bites_if=[["resumed", "own-layer-types"]],
    hooks=resuming.BEFORE_WEIGHTS.add(_read_only_the_version, resuming.HOOK),
    only_if="the model has layer types of its own, as DeepseekV4 and Dory have",
)
