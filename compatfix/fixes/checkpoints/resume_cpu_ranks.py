"""On several ranks the optimizer's state is loaded onto the rank's device, and torch cannot load onto "cpu:0"."""

from __future__ import annotations

import sys

from compatfix.core import gate
from compatfix.core.calls import RAISES, Call, Edit
from compatfix.core.fix import Fix, source
from compatfix.core.patching import Shadow
from compatfix.core.versions import Span

_ID = "resume-cpu-ranks"


def _onto_plain_cpu(call: Call) -> Edit | None:
    arguments = call.instance.args
    if not call["checkpoint"] or not str(device := arguments.device).startswith("cpu:"):
        return None
    caches = [name for name, value in vars(arguments).items() if value is device]  # of that property
    return Edit(RAISES, during=[Shadow(arguments, name, sys.modules["torch"].device("cpu")) for name in caches])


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
    hooks=(
        gate.before(
            "transformers.trainer:Trainer._load_optimizer_and_scheduler", _onto_plain_cpu, takes=("checkpoint",)
        ),
    ),
    only_if="you train on several ranks without an accelerator",
)
