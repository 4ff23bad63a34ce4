"""In training mode a checkpointed layer drops its cache, and `generate` goes on to pass it only the newest token.

Trainer leaves the model in that mode. Without gradients there is nothing to checkpoint.
"""

from __future__ import annotations

from compatfix.core import gate
from compatfix.core.calls import ARITHMETIC, Call, Edit
from compatfix.core.fix import Fix
from compatfix.core.patching import Shadow
from compatfix.core.versions import Span

_ID = "generate-while-checkpointing"


def _without_checkpointing(call: Call) -> Edit | None:
    modules = call.instance.modules() if getattr(call.instance, "training", False) else ()
    on = [module for module in modules if module.training and vars(module).get("gradient_checkpointing") is True]
    return Edit(ARITHMETIC, during=[Shadow(module, "gradient_checkpointing", False) for module in on]) if on else None


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="generate gives wrong tokens right after training with gradient checkpointing.",
    symptom=(
        'The text is nonsense after its first token. A warning says "Caching is incompatible with gradient '
        'checkpointing".'
    ),
    remedy="Checkpointing is off while the model generates, as from 5.24.",
    upstream="https://github.com/huggingface/trl/issues/3683",
    affects=({"transformers": Span("4.53.0", "5.24.0")},),
    hooks=(gate.before("transformers.generation.utils:GenerationMixin.generate", _without_checkpointing),),
    changes_numbers=True,
    errors=["Caching is incompatible with gradient checkpointing"],
    only_if="you generate without model.eval() while gradient checkpointing is on",
    bites_if=[["grpo", "checkpointing"]],
)
