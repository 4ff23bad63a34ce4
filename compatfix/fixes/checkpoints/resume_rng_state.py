"""`rng_state.pth` holds a numpy array, which `torch.load` refuses under `weights_only`.

That is torch's default from 2.6, and 4.51 asks for it on older torch too. It stays on here: four numpy types are
allowed for the length of that one load.
"""

from __future__ import annotations

from typing import Any

from compatfix.core.record import Fix, Hook, issue
from compatfix.core.versions import Span
from compatfix.resuming import random_state
from compatfix.runtime.patching import Patcher


def _patch(patcher: Patcher, trainer_module: Any) -> None:
    patcher.around(trainer_module.Trainer, "_load_rng_state", lambda trainer: random_state.numpy_arrays_allowed())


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
    hooks=(Hook("transformers.trainer", _patch),),
    beyond_repair={"torch": Span(fixed="2.5.0")},
    advice='torch below 2.5 cannot load the file with weights_only on: install "torch>=2.5" or "transformers<4.51".',
    only_if="you resume from a checkpoint",
)
