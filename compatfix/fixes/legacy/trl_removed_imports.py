"""TRL imports names that transformers has removed. The table of vanished names has them, so this only tells doctor."""

from compatfix.core.fix import CLASH, Fix
from compatfix.core.versions import Span
from compatfix.fixes.legacy.old_transformers_names import FIX as NAMES

FIX = Fix(
    id="trl-removed-imports",
    severity="crash",
    summary="TRL, or its DPO trainer, cannot be imported.",
    symptom="\"cannot import name 'top_k_top_p_filtering' from 'transformers'\", or the same for "
    "'MODEL_FOR_VISION_2_SEQ_MAPPING_NAMES'.",
    errors=["cannot import name top_k_top_p_filtering", "cannot import name MODEL_FOR_VISION_2_SEQ_MAPPING_NAMES"],
    remedy="compatfix restores the names, if apply() is called before TRL is imported.",
    upstream="https://github.com/huggingface/trl/issues/1409",
    affects=(
        {"trl": Span(fixed="0.8.0"), "transformers": Span("4.39.0")},
        {"trl": Span("0.9.6", "0.23.0"), "transformers": Span("5.0.0")},
    ),
    bites_if=[["always"]],
    hooks=NAMES.hooks[:1],
    requires=(NAMES.id,),
    kind=CLASH,
)
