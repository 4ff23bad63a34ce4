"""Turns the watch on."""

from __future__ import annotations

from compatfix import runs
from compatfix.core.record import SERVICE, Fix, issue
from compatfix.core.versions import Span
from compatfix.runs import engines
from compatfix.runs.trainer_loop import TrainerLoop
from compatfix.runtime.state import process
from compatfix.watch import WATCH


def _start(run: runs.Run) -> None:
    from compatfix.watch.watching import Watch

    loop = TrainerLoop(run.trainer)
    if loop.engine is None or not loop.engine.whole_tensors:
        name = loop.engine.name if loop.engine else engines.unknown(run.trainer)
        runs.stand_aside([WATCH], f"{name} shards or hides the tensors", quietly=True)
    elif not process.facts.trial:
        run.callback(Watch(loop).stop)


FIX = Fix(
    id=WATCH,
    severity="lost-work",
    summary="A run can break an invariant of training without a word, through a new fault or a mistake in the script.",
    symptom="Weights that do not change, layers with no gradient, tensors that the optimizer lacks, "
    "weights that differ between ranks, or no label that is scored.",
    remedy="The first optimizer steps are sampled, and each broken invariant gets one warning. The run is not changed.",
    upstream=issue(35437),
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["always"]],
    hooks=runs.subscribe(WATCH, _start),
    kind=SERVICE,
)
