"""accelerate 0.29.0 and 0.29.1 ask nvidia-smi about the GPUs every time that a PartialState is made."""

from __future__ import annotations

from typing import Any

from compatfix.core import messages
from compatfix.core.calls import SAME_RESULT
from compatfix.core.fix import Fix, Hook, source
from compatfix.core.patching import Patcher
from compatfix.core.versions import Span


def _patch(patcher: Patcher, state_module: Any) -> None:
    answers: list[bool] = []

    def once(stock: Any) -> bool:
        if not answers:
            answers.append(stock())
        else:
            messages.helped(FIX.id, SAME_RESULT)
        return answers[0]

    patcher.wrap(state_module, "check_cuda_p2p_ib_support", once)


FIX = Fix(
    id="nvidia-smi-once",
    severity="waste",
    summary="On CUDA, accelerate starts nvidia-smi several times in every training step.",
    symptom="Steps are slow and the GPU idles. Machines without an NVIDIA GPU are not affected.",
    remedy="nvidia-smi is asked once.",
    upstream=source("accelerate", "0.29.1", "state.py"),
    affects=({"accelerate": Span("0.29.0", "0.29.2")},),
    bites_if=[["cuda"]],
    hooks=(Hook("accelerate.state", _patch),),
    stand_in="a script in nvidia-smi's place and a state labelled as CUDA",
)
