"""Turns the watch on."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from compatfix import runs
from compatfix.core.record import SERVICE, Fix, Hook, issue
from compatfix.core.versions import Span
from compatfix.runtime.patching import Patcher
from compatfix.runtime.state import process
from compatfix.watch import WATCH


def _start(run: runs.Run) -> None:
    from compatfix.watch import watching

    if not process.on_trial:
        watching.start(run)


def _late(name: str) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        from compatfix.watch import uninitialised

        return getattr(uninitialised, name)(*args, **kwargs)

    return wrapper


def _patch(patcher: Patcher, modeling_utils: ModuleType) -> None:
    if hasattr(modeling_utils.PreTrainedModel, "_initialize_missing_keys"):
        patcher.wrap(modeling_utils.PreTrainedModel, "_initialize_missing_keys", _late("initialising"))
        patcher.wrap(modeling_utils.PreTrainedModel, "from_pretrained", _late("loading"))


FIX = Fix(
    id=WATCH,
    severity="lost-work",
    summary="A run can break an invariant of training without a word, through a new fault or a mistake in the script.",
    symptom="Weights that do not change, layers with no gradient, tensors that the optimizer lacks or that were never "
    "initialised, weights that differ between ranks, or no label that is scored.",
    remedy="The first optimizer steps are sampled, and each broken invariant gets one warning. The run is not changed.",
    upstream=issue(35437),
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["always"]],
    hooks=(*runs.subscribe(WATCH, _start), Hook("transformers.modeling_utils", _patch)),
    kind=SERVICE,
)
