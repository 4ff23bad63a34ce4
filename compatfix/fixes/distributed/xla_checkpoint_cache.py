"""The KV cache stays on under XLA's gradient checkpointing, so the recomputed forward pass appends to it again."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from compatfix.core import messages, models
from compatfix.core.fix import Fix, issue
from compatfix.core.patching import Shadow
from compatfix.core.versions import Span
from compatfix.training import runs

_ID = "xla-checkpoint-cache"


def _start(run: runs.Run) -> None:
    trainer = run.trainer
    configs = {id(part.config): part.config for part in models.pretrained_parts(trainer.model)}

    def training_step(stock: Any, *args: Any, **kwargs: Any) -> Any:
        # For the step only: checkpoints are saved between steps, and keep the user's value.
        with ExitStack() as stack:
            for config in configs.values():
                if getattr(config, "use_cache", False):
                    stack.enter_context(Shadow(config, "use_cache", False))
            return stock(*args, **kwargs)

    sharding = trainer.args.fsdp_config or {}
    if sharding.get("xla") and sharding.get("xla_fsdp_grad_ckpt"):
        run.intercept(trainer, "training_step", training_step)
        if any(getattr(config, "use_cache", False) for config in configs.values()):
            messages.acted(_ID)


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="With xla_fsdp_grad_ckpt, the attention gradients are wrong, or the backward pass crashes.",
    symptom="On 4.38 training goes on with zero gradients for k_proj and v_proj, LoRA adapters included. On "
    '4.39-4.40 Gemma crashes at `attn_weights + causal_mask` with "Check failed: dim1 == dim2".',
    errors=["Check failed: dim1 == dim2"],
    remedy="use_cache is off during each training step. The saved config keeps your value.",
    upstream=issue(30155),
    affects=({"transformers": Span("4.36.0", "4.41.0"), "torch_xla": Span()},),
    bites_if=[["xla", "xla-checkpointing"]],
    hooks=runs.subscribe(_start),
    stand_in="XLA's CPU device",
    changes_numbers=True,
)
