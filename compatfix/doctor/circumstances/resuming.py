"""Circumstances of resuming and evaluating."""

from __future__ import annotations

from pathlib import Path

from compatfix.core.versions import Span
from compatfix.doctor.circumstances.answers import (
    CODE,
    DATA,
    LOG,
    Answer,
    Circumstance,
    agreed,
    at_most,
    every,
    grouped,
    negated,
    resumed,
    several_epochs,
    uneven,
)
from compatfix.doctor.folders import scale
from compatfix.doctor.folders.folder import ADAPTER
from compatfix.doctor.folders.history import number
from compatfix.doctor.folders.releases import COUNTED, MEAN_WITH_KWARGS
from compatfix.doctor.folders.run import SavedRun
from compatfix.source.documents import strings, table


def _resumed_late(run: SavedRun, version: str) -> Answer:
    start = number(run.part.get("first_step")) or run.history.resumed_at
    epoch = run.history.logged("epoch").get(int(start)) if start else None
    late = epoch > 1 and epoch % 1 > 0 if epoch is not None else at_most(several_epochs(run, version))
    return every([resumed(run, version), late, negated(run.uses("ignore_data_skip"))])


def _misplaced(run: SavedRun, version: str) -> Answer:
    """Within the first epoch's whole windows, a resume lands right."""
    odd, start = uneven(run, version), number(run.part.get("first_step")) or run.history.resumed_at
    if not odd or not start:
        return at_most(odd)
    return start >= (run.history.batches(run.accumulation or 1) or 0) // (run.accumulation or 1)


def _eval_multiplied(run: SavedRun, version: str) -> Answer:
    wrong = {COUNTED, MEAN_WITH_KWARGS} if Span(fixed="4.49.0").covers(version) else {MEAN_WITH_KWARGS}
    return agreed(kind in wrong for kind in scale.losses(run, version))


def _evaluated(run: SavedRun, _: str) -> Answer:
    if run.history.evaluations or run.folder.names & {"eval_results.json"}:
        return True
    return False if run.history.log else None


def best_saved_step(run: SavedRun) -> int | None:
    """The step of the best checkpoint that was saved."""
    metric = "".join(strings(run.option("metric_for_best_model"))) or "loss"
    scores = run.history.logged(metric if metric.startswith("eval_") else f"eval_{metric}")
    interval = number(run.history.state.get("save_steps")) if run.option("save_strategy") == "steps" else 1
    saved = [step for step in scores if step and (not interval or step % interval == 0 or step == run.history.step)]
    return max(saved, key=lambda step: scores[step] * (1 if run.option("greater_is_better") else -1), default=None)


def _best_missed(run: SavedRun, _: str) -> Answer:
    best, kept = best_saved_step(run), "".join(strings(run.history.state.get("best_model_checkpoint")))
    if not kept and number(run.history.state.get("best_global_step")):  # there was a best score, and nothing to load
        return True
    if best is None or not run.has_arguments:
        return None
    return not (kept.endswith(f"-{best}") if kept else best == run.history.step)


def _best_loaded(run: SavedRun, _: str) -> Answer:
    return every([run.uses("load_best_model_at_end"), run.history.finished or None])


def _global_shuffle(run: SavedRun, version: str) -> Answer:
    return table(run.option("accelerator_config")).get("use_seedable_sampler") is False or grouped(run, version)


def _other_batch_size(run: SavedRun, _: str) -> Answer:
    saved, asked = number(run.history.state.get("train_batch_size")), number(run.option("per_device_train_batch_size"))
    return at_most(saved != asked * run.gpus) if saved and asked else None


def _named_adapters(run: SavedRun, _: str) -> Answer:
    found = (file for pattern in ("", "checkpoint-*/") for file in Path(run.folder.path).glob(f"{pattern}*/{ADAPTER}"))
    return at_most(any(not file.parent.name.startswith("checkpoint-") for file in found))


_C = Circumstance
CIRCUMSTANCES = {
    "resumed": _C("the run is resumed with resume_from_checkpoint", resumed, LOG),
    "resumed-within-later-epoch": _C("resume_from_checkpoint starts within a later epoch", _resumed_late, LOG),
    "uneven-epochs": _C("an epoch is not a whole number of accumulation windows", _misplaced, DATA),
    "global-shuffle": _C("group_by_length is on or use_seedable_sampler off", _global_shuffle),
    "random-data": _C("the collator or dataset uses random numbers, as masked language modeling does"),
    "stream-replayed": _C("a stream is resumed", look=DATA),
    "stream-repeated": _C(
        "a stream was resumed after its first pass",
        lambda run, version: at_most(every([run.history.streamed, several_epochs(run, version)])),
        LOG,
    ),
    "other-batch-size": _C("the batch size was changed at the resume", _other_batch_size),
    "named-adapters": _C('an adapter is not named "default"', _named_adapters),
    "own-reference": _C("no ref_model is given", lambda run, _: at_most(not run.folder.adapter)),
    "cut-checkpoint": _C("the last checkpoint is damaged", lambda run, _: bool(run.folder.cut)),
    "rotated-among-others": _C(
        "the output folder held checkpoints of another run, and save_total_limit was set",
        lambda run, _: at_most(run.uses("save_total_limit")),
        "whether the folder holds this run's last checkpoint",
    ),
    "on-the-cpu": _C("the ranks run on the CPU", lambda run, _: run.runs_on("MULTI_CPU")),
    "own-loop": _C("the training loop is your own", lambda run, _: False),  # doctor reads Trainer's folders
    "best-model-loaded": _C("the run comes to its end with load_best_model_at_end on", _best_loaded),
    "best-step-unsaved": _C("the best score falls between two saves, or save_strategy is best", _best_missed, LOG),
    "evaluated": _C("the model is evaluated", _evaluated),
    "evaluated-first": _C("evaluate() or predict() is called before train()"),
    "eval-loss-multiplied": _C("the release takes the model's loss for a sum", _eval_multiplied, CODE),
    "second-eval-set": _C("a second set is evaluated"),
    "predicted": _C("predict() is called"),
}
