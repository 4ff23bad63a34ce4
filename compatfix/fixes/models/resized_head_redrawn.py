"""Resizing makes a new head, without the mark by which `post_init` knows a module that already has its weights."""

from __future__ import annotations

from compatfix.core import gate
from compatfix.core.calls import SAME_RESULT, Call, Edit
from compatfix.core.fix import Fix, issue
from compatfix.core.versions import Span

_MARK, _MODEL = "_is_hf_initialized", "transformers.modeling_utils:PreTrainedModel"


def _keep_mark(call: Call) -> Edit | None:
    old = call.named().get("old_lm_head", call["old_embeddings"])
    is_lost = getattr(old, _MARK, False) and not getattr(call.result, _MARK, False)
    return Edit(SAME_RESULT, assign=[(call.result, _MARK, True)]) if is_lost else None


FIX = Fix(
    id="resized-head-redrawn",
    severity="lost-work",
    summary="post_init() randomly reinitializes a resized head.",
    symptom="No message is printed. The pretrained head is random, and the first loss is that of an untrained model.",
    remedy="A resized module counts as initialized if the one that it replaces did.",
    upstream=issue(35141),
    affects=({"transformers": Span("4.38.0", "5.5.0")},),
    bites_if=[["own-model", "resized"]],
    hooks=(gate.after(f"{_MODEL}._get_resized_lm_head PreTrainedModel._get_resized_embeddings", _keep_mark),),
    changes_numbers=True,
    only_if="post_init() or init_weights() runs after resize_token_embeddings, as in a model that wraps another",
)
