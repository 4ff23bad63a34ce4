"""Load the state of CLIP's text encoder under the names that it has on the other side of 5.6."""

from __future__ import annotations

from typing import Any

import transformers

from compatfix.probes import Finding
from compatfix.probes.kit import folders, models


def clip() -> Any:
    """A text encoder with weights of its own."""
    return transformers.CLIPTextModel(transformers.CLIPTextConfig(**models.TEXT, bos_token_id=1, eos_token_id=2))


def probe() -> Finding:
    saved, model = clip(), clip()
    state = {
        name.removeprefix("text_model.") if name.startswith("text_model.") else f"text_model.{name}": tensor
        for name, tensor in saved.state_dict().items()
    }
    missing = model.load_state_dict(state, strict=False).missing_keys
    return Finding(bool(folders.changed(model, saved)), f"{len(missing)} of {len(state)} tensors are not loaded")
