"""`rng_state.pth` holds a numpy array, which `torch.load` refuses under `weights_only`.

That is torch's default from 2.6, and 4.51 asks for it on older torch too. It stays on here: four numpy types are
allowed for the length of that one load.
"""

from __future__ import annotations

from compatfix.core import gate
from compatfix.core.calls import RAISES, Call, Edit
from compatfix.core.fix import Fix, issue
from compatfix.core.versions import Span
from compatfix.training.resuming import random_state


def _allow_arrays(call: Call) -> Edit | None:
    return Edit(RAISES, during=[random_state.numpy_arrays_allowed()]) if call["checkpoint"] else None


FIX = Fix(
    id="resume-rng-state",
    severity="crash",
    summary="Resuming from a checkpoint crashes on rng_state.pth.",
    symptom='"_pickle.UnpicklingError: Weights only load failed", naming numpy\'s multiarray._reconstruct.',
    errors=["Weights only load failed"],
    remedy="The numpy types in that file are allowed during that load only. weights_only stays on.",
    upstream=issue(37162),
    affects=(
        {"transformers": Span(fixed="4.47.0"), "torch": Span("2.6.0")},
        {"transformers": Span("4.51.0", "4.52.0"), "torch": Span(fixed="2.6.0")},
    ),
    bites_if=[["resumed"]],
    hooks=(gate.before("transformers.trainer:Trainer._load_rng_state", _allow_arrays, takes=("checkpoint",)),),
    beyond_repair={"torch": Span(fixed="2.5.0")},
    advice='torch below 2.5 cannot load the file with weights_only on: install "torch>=2.5" or "transformers<4.51".',
    only_if="you resume from a checkpoint",
)
