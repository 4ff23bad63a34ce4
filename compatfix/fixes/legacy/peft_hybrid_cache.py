"""PEFT imports `HybridCache`, which transformers 5.0 removed. A placeholder only moves the crash."""

from compatfix.core.fix import CLASH, Fix
from compatfix.core.versions import Span

FIX = Fix(
    id="peft-hybrid-cache",
    severity="crash",
    summary="PEFT cannot be imported, and with it installed neither can Trainer.",
    symptom="\"ImportError: cannot import name 'HybridCache' from 'transformers'\".",
    errors=["cannot import name HybridCache from transformers"],
    remedy="PEFT can be imported, with a placeholder for the class, but prefix tuning of Gemma 2 and 3 still raises.",
    advice='Install "peft>=0.18" or "transformers<5".',
    upstream="https://github.com/huggingface/peft/issues/3333",
    affects=({"peft": Span("0.16.0", "0.18.0"), "transformers": Span("5.0.0")},),
    bites_if=[["always"]],
    hooks=(),
    kind=CLASH,
)
