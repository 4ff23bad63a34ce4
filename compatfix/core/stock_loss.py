"""Upstream's choice of a model's default loss, made in a way that torch.compile can trace."""

from __future__ import annotations

import sys
from typing import Any

from compatfix.core import messages
from compatfix.core.functions import compile_time


def mapping() -> dict[Any, Any]:
    """Upstream's LOSS_MAPPING."""
    return sys.modules["transformers.modeling_utils"].LOSS_MAPPING  # type: ignore[no-any-return]


@compile_time
def known_or_causal(loss_type: str | None) -> str:
    """The key of LOSS_MAPPING for a loss type. Upstream falls back on the causal loss."""
    if loss_type in mapping():
        return str(loss_type)
    if loss_type is not None:
        messages.say_once(f"loss_type={loss_type!r} is not known to transformers, which uses ForCausalLMLoss instead.")
    return "ForCausalLM"


@compile_time
def named_in(model_class: type) -> str | None:
    """The key of LOSS_MAPPING that comes first in the class's name."""
    name = model_class.__name__
    return name if name in mapping() else min((key for key in mapping() if key in name), key=name.find, default=None)
