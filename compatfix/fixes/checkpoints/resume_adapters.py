"""PEFT saves the adapter "default" in the checkpoint itself, and each other in a folder of its name. Trainer reads only
one of the two kinds, and leaves one adapter active. What it has not loaded is loaded after it.
"""

from __future__ import annotations

from compatfix.core.fix import Fix, issue
from compatfix.core.versions import Span
from compatfix.training import resuming

FIX = Fix(
    id=resuming.ADAPTERS,
    severity="lost-work",
    summary="resume_from_checkpoint and load_best_model_at_end leave out an adapter, or give it another's weights.",
    symptom='At most the warning "Could not locate the best model". The adapter has its initial or its last weights.',
    remedy="Each adapter is loaded from its own folder, and those that were active and trained stay so.",
    upstream=issue(30478),
    affects=({"transformers": Span("4.38.0"), "peft": Span()},),
    bites_if=[["resumed", "named-adapters"], ["best-model-loaded", "named-adapters"]],
    hooks=resuming.HOOKS,
    changes_numbers=True,
    only_if='the model has several adapters, or one that is not named "default"',
)
