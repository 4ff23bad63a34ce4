"""Only flash attention tells flattened rows apart by `position_ids`. From 4.53.1 the other kinds do so too, unless
the model makes a cache, which Trainer turns off from 5.0.
"""

from __future__ import annotations

from compatfix.core.record import CHOICE, Fix
from compatfix.core.versions import Span

FIX = Fix(
    id="flattened-rows",
    severity="wrong-training",
    summary="Rows that DataCollatorWithFlattening joins attend to each other.",
    symptom="No message is printed. The loss differs from that of the same rows with padding.",
    remedy="Nothing: that collator is made for flash attention, and packing across rows is also a recipe.",
    upstream="https://github.com/axolotl-ai-cloud/axolotl/pull/3796",
    affects=({"transformers": Span("4.44.0", "5.0.0")},),
    bites_if=[["causal-model", "flattened-rows"]],
    hooks=(),
    kind=CHOICE,
    advice='Use attn_implementation="flash_attention_2", or from 4.53.1 set model.config.use_cache = False.',
    only_if="you flatten or pack rows without flash attention",
)
