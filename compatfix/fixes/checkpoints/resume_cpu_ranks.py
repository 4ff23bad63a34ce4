"""On several ranks the optimizer's state is loaded onto the rank's device, and torch cannot load onto "cpu:0"."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from compatfix.core.record import Fix, Hook, source
from compatfix.core.versions import Span
from compatfix.runtime import messages
from compatfix.runtime.patching import Patcher, Shadow
from compatfix.runtime.protocols import Trainer

_ID = "resume-cpu-ranks"


def _load(stock: Callable[..., None], trainer: Trainer, /, checkpoint: str | None) -> None:
    with ExitStack() as stack:
        if checkpoint and str(device := trainer.args.device).startswith("cpu:"):
            for cache in [name for name, value in vars(trainer.args).items() if value is device]:  # of that property
                stack.enter_context(Shadow(trainer.args, cache, sys.modules["torch"].device("cpu")))
                messages.acted(_ID)
        return stock(trainer, checkpoint)


def _patch(patcher: Patcher, trainer_module: Any) -> None:
    patcher.wrap(trainer_module.Trainer, "_load_optimizer_and_scheduler", _load, takes=("checkpoint",))


FIX = Fix(
    id=_ID,
    severity="crash",
    summary="On several CPU ranks, resuming crashes on optimizer.pt.",
    symptom='"don\'t know how to restore data location of torch.storage.UntypedStorage (tagged with cpu:0)".',
    errors=["how to restore data location of torch.storage.UntypedStorage"],
    remedy="The state is loaded onto the CPU.",
    upstream=source("transformers", "5.17.0", "trainer.py"),
    affects=({"transformers": Span(fixed="5.18.0"), "accelerate": Span("0.29.0")},),
    bites_if=[["resumed", "several-ranks", "on-the-cpu"]],
    hooks=(Hook("transformers.trainer", _patch),),
    only_if="you train on several ranks without an accelerator",
)
