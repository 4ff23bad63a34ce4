"""Resizing makes a new head, without the mark by which `post_init` knows a module that already has its weights."""

from __future__ import annotations

from typing import Any

from compatfix.core.record import Fix, Hook, issue
from compatfix.core.versions import Span
from compatfix.runtime.patching import Patcher
from compatfix.runtime.protocols import Module


def _resized(stock: Any, model: Module, /, *args: Any, **kwargs: Any) -> Any:
    old = args[0] if args else kwargs.get("old_lm_head", kwargs.get("old_embeddings"))
    new = stock(model, *args, **kwargs)
    if getattr(old, "_is_hf_initialized", False):
        new._is_hf_initialized = True
    return new


def _patch(patcher: Patcher, modeling: Any) -> None:
    patcher.wrap(modeling.PreTrainedModel, "_get_resized_lm_head", _resized, takes=("old_lm_head",))
    patcher.wrap(modeling.PreTrainedModel, "_get_resized_embeddings", _resized, takes=("old_embeddings",))


FIX = Fix(
    id="resized-head-redrawn",
    severity="lost-work",
    summary="post_init() randomly reinitializes a resized head.",
    symptom="No message is printed. The pretrained head is random, and the first loss is that of an untrained model.",
    remedy="A resized module counts as initialized if the one that it replaces did.",
    upstream=issue(35141),
    affects=({"transformers": Span("4.38.0", "5.5.0")},),
    bites_if=[["own-model", "resized"]],
    hooks=(Hook("transformers.modeling_utils", _patch),),
    changes_numbers=True,
    only_if="post_init() or init_weights() runs after resize_token_embeddings, as in a model that wraps another",
)
