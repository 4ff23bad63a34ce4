"""Trainer spares LayerNorm from weight decay by type, and learned to spare RMSNorm by name in 4.49 and 4.53."""

from __future__ import annotations

from compatfix.core.fix import CHOICE, Fix, issue
from compatfix.core.versions import Span

FIX = Fix(
    id="norm-weight-decay",
    severity="wrong-training",
    summary="Weight decay also shrinks the RMSNorm weights of Mistral, Qwen2 and others; from 4.53 it does not.",
    symptom="No message is printed. The same script ends with other weights on a later release.",
    remedy="Nothing: a tuned recipe may count on either.",
    upstream=issue(35927),
    affects=({"transformers": Span("4.38.0", "4.53.0")},),
    bites_if=[["weight-decay", "trained-rms-norms"]],
    hooks=(),
    kind=CHOICE,
    advice='To exempt them, override Trainer.get_decay_parameter_names and leave out the names that hold "norm".',
    only_if="weight_decay is above 0 and the norms are trained",
)
