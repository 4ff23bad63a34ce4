"""Turns the watch on."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

from compatfix import runs
from compatfix.core.record import SERVICE, Fix, Hook, issue
from compatfix.core.versions import Span
from compatfix.runs import accelerate_loop
from compatfix.runs.loop import Loop
from compatfix.runs.trainer_loop import TrainerLoop
from compatfix.runtime.patching import Patcher
from compatfix.runtime.state import process
from compatfix.watch import WATCH, untrained_tokens


def _watch(loop: Loop) -> Callable[[], None]:
    from compatfix.watch.watching import Watch

    return Watch(loop).stop


def _start(run: runs.Run) -> None:
    if not process.facts.trial:
        run.callback(_watch(TrainerLoop(run.trainer)))


def _patch_accelerate(patcher: Patcher, module: ModuleType) -> None:
    patcher.set(accelerate_loop.starters, WATCH, _watch)


def _patch_models(patcher: Patcher, modeling_utils: ModuleType) -> None:
    patcher.wrap(modeling_utils.PreTrainedModel, "resize_token_embeddings", untrained_tokens.resizing)


FIX = Fix(
    id=WATCH,
    severity="lost-work",
    summary="A run can train wrongly without a warning, because of a new bug or a mistake in the script.",
    symptom="The loss falls and the model is useless: its batches lack a stop token or count padding in the loss, or "
    "its weights get no gradient, do not change, or differ between ranks.",
    remedy="The first optimizer steps are checked, and each failed check gets one warning. The run is not changed.",
    upstream=issue(35437),
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["always"]],
    hooks=(
        accelerate_loop.HOOK,
        Hook(accelerate_loop.HOOK.module, _patch_accelerate),
        *runs.subscribe(WATCH, _start),
        Hook("transformers.modeling_utils", _patch_models),
    ),
    kind=SERVICE,
)
