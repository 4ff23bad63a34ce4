"""Turns the watch on."""

from __future__ import annotations

from collections.abc import Callable

from compatfix.core import gate
from compatfix.core.calls import Call
from compatfix.core.fix import SERVICE, Fix, issue
from compatfix.core.state import process
from compatfix.core.versions import Span
from compatfix.training import runs
from compatfix.training.runs import accelerate_loop
from compatfix.training.runs.loop import Loop
from compatfix.training.runs.trainer_loop import TrainerLoop
from compatfix.training.watch import WATCH, untrained_tokens


def _watch(loop: Loop) -> Callable[[], None]:
    from compatfix.training.watch.watching import Watch

    process.has_watched = True
    return Watch(loop).stop


def _start_loop(made: Call) -> None:
    _watch(made.result)


def _start(run: runs.Run) -> None:
    if not process.facts.trial:
        run.callback(_watch(TrainerLoop(run.trainer)))


_RESIZE = "transformers.modeling_utils:PreTrainedModel.resize_token_embeddings"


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
        *accelerate_loop.STARTS.add(_start_loop, accelerate_loop.HOOK),
        *runs.subscribe(_start),
        gate.around(_RESIZE, untrained_tokens.resizing, when=(_RESIZE,)),
    ),
    kind=SERVICE,
)
