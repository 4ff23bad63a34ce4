"""Under SDPA a model no longer falls back to eager attention for `output_attentions=True`, and returns no maps."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from compatfix.core import messages
from compatfix.core.calls import CONTRADICTS, RAISES
from compatfix.core.fix import OLD_CODE, Fix, Hook, source
from compatfix.core.patching import Patcher
from compatfix.core.protocols import Module, Tensor
from compatfix.core.versions import Span

_ID = "attention-maps"


def _attend(
    stock: Callable[..., Any],
    /,
    module: Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Written out, so that the output depends on the maps, as gradients with respect to them need."""
    if (
        not kwargs.get("output_attentions")
        or args
        or any(kwargs.get(name) is not None for name in ("softcap", "head_mask", "s_aux"))
    ):
        return stock(module, query, key, value, attention_mask, *args, **kwargs)
    torch, groups = sys.modules["torch"], query.shape[1] // key.shape[1]
    key, value = (tensor.repeat_interleave(groups, dim=1) for tensor in (key, value))
    # In float32, as SDPA has them: float16 would overflow.
    scores = query.float() @ key.float().transpose(-1, -2) * (kwargs.get("scaling") or query.shape[-1] ** -0.5)
    scores = scores if kwargs.get("position_bias") is None else scores + kwargs["position_bias"]
    is_causal = getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
    if attention_mask is None and is_causal and query.shape[2] > 1:
        attention_mask = torch.ones_like(scores[:1, :1], dtype=torch.bool).tril()
    if attention_mask is not None:
        mask = attention_mask[..., : key.shape[2]]
        scores = scores.masked_fill(~mask, torch.finfo(scores.dtype).min) if mask.dtype == torch.bool else scores + mask
    maps = torch.nn.functional.dropout(
        scores.softmax(-1, dtype=torch.float32).to(query.dtype), kwargs.get("dropout", 0.0)
    )
    messages.helped(_ID, CONTRADICTS)
    return (maps @ value).transpose(1, 2).contiguous(), maps


def _set_option(stock: Callable[..., None], config: Any, value: bool) -> None:
    if value and config._attn_implementation == "sdpa":  # upstream would raise
        config._attn_implementation = "eager"
        messages.helped(_ID, RAISES)
    stock(config, value)


def _patch(patcher: Patcher, modeling: ModuleType) -> None:
    table = modeling.ALL_ATTENTION_FUNCTIONS._global_mapping
    patcher.set(table, "sdpa", patcher.switched(table["sdpa"], _attend, traced=True))
    base = sys.modules["transformers.configuration_utils"].PretrainedConfig
    if isinstance(option := vars(base).get("output_attentions"), property) and option.fset:
        patcher.set(base, "output_attentions", option.setter(patcher.switched(option.fset, _set_option)))


FIX = Fix(
    id=_ID,
    severity="crash",
    summary="output_attentions=True gives no attention maps under SDPA, which is the default.",
    symptom=("outputs.attentions is empty or None, and a warning says that sdpa does not support output_attentions."),
    remedy="That call computes attention explicitly and returns the maps, as transformers 4 did.",
    upstream=source("transformers", "5.0.0", "integrations/sdpa_attention.py"),
    affects=({"transformers": Span("4.53.0")},),
    hooks=(Hook("transformers.modeling_utils", _patch),),
    kind=OLD_CODE,
    errors=[
        "attention does not support output_attentions",
        "The output_attentions attribute is not supported when using",
    ],
    bites_if=[["old-code"]],
)
