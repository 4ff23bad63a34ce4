"""GRPO and RLOO stop a rollout only at the tokenizer's eos, although the model's generation config may list more.

They compare the ids with one number, to mask what follows it and to tell a truncated rollout. So while they generate,
that number equals each stop token.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from compatfix.core import gate, models
from compatfix.core.calls import CONTRADICTS, Call, Edit
from compatfix.core.fix import Fix, Hook
from compatfix.core.patching import Patcher, Shadow
from compatfix.core.protocols import Tensor
from compatfix.core.versions import Span

_ID = "rollout-stop-tokens"


class _AnyOf(int):
    """The eos token's id, which also equals the other stop tokens'."""

    others: list[int]

    def __eq__(self, token: object) -> bool:
        return int(self) == token or token in self.others

    __hash__ = int.__hash__

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Tensor], _: object, args: Any = (), kwargs: Any = None
    ) -> Tensor:
        if function.__name__ in ("eq", "__eq__") and isinstance(stop := args[1], cls):
            return sys.modules["torch"].isin(args[0], args[0].new_tensor([int(stop), *stop.others]))
        return function(*(int(given) if isinstance(given, cls) else given for given in args), **kwargs or {})


def _stop_at_any(call: Call) -> Edit | None:
    trainer, config = call.instance, getattr(call.instance, "generation_config", None)
    listed = getattr(getattr(models.unwrap(trainer.model), "generation_config", None), "eos_token_id", None)
    tokenizer = getattr(trainer, "_tokenizer", None) or trainer.processing_class
    holder = trainer if "eos_token_id" in vars(trainer) else tokenizer
    is_given = "eos_token_id" in (getattr(trainer.args, "generation_kwargs", None) or {})
    if config is None or is_given or config.eos_token_id != holder.eos_token_id or holder.eos_token_id is None:
        return None
    stop = _AnyOf(holder.eos_token_id)
    stop.others = [
        token for token in (listed if isinstance(listed, list) else [listed]) if token not in (None, int(stop))
    ]
    if not stop.others:
        return None
    during = [Shadow(holder, "eos_token_id", stop), Shadow(config, "eos_token_id", [int(stop), *stop.others])]
    was = "rollouts would have run past a stop token of the model's generation config"
    return Edit(CONTRADICTS, was, "they now end at any of them", during=during)


def _patch(patcher: Patcher, module: ModuleType) -> None:
    trainer = getattr(module, "RLOOTrainer" if "rloo" in module.__name__ else "GRPOTrainer")
    if hasattr(trainer, "_generate_and_score_completions"):  # RLOO has it from 0.22
        patcher.wrap(trainer, "_generate_and_score_completions", gate.reading_before(patcher, _stop_at_any))


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="GRPO's and RLOO's rollouts run past the model's second stop token.",
    symptom="No message is printed. Completions go on after the end of the turn, and most count as truncated.",
    remedy=(
        "A rollout ends at any stop token of the model's generation config, unless you set eos_token_id in "
        "generation_kwargs."
    ),
    upstream="https://github.com/huggingface/trl/pull/7039",
    affects=({"trl": Span("0.16.0", "1.14.2")},),
    hooks=(Hook("trl.trainer.grpo_trainer", _patch), Hook("trl.trainer.rloo_trainer", _patch)),
    changes_numbers=True,
    only_if="the model has several stop tokens, as Gemma and Llama 3 do",
    bites_if=[["grpo", "several-stop-tokens"]],
)
