"""By what factor a release multiplied a run's gradient and logged loss, from the table that the fix itself uses."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from compatfix.core.versions import Span
from compatfix.doctor.runs import releases
from compatfix.doctor.runs.releases import COUNTED, MEAN, MEAN_WITH_KWARGS
from compatfix.doctor.runs.run import Run
from compatfix.scaling.quirks import _CHANGES, Quirks

_ACCELERATE_DIVIDES = (Span(fixed="4.46.2"), Span("5.2.0", "5.5.4"))
_SMOOTHER_COUNTS = Span("5.15.0")


class Factors(NamedTuple):
    """1 is right."""

    gradient: float = 1
    logged: float = 1


@cache
def _quirks(version: str) -> Quirks:
    quirks = Quirks()
    for since, changes in _CHANGES.items():
        if Span(since).covers(version):
            quirks = quirks._replace(**changes)  # type: ignore[arg-type]
    return quirks


def losses(run: Run, version: str) -> frozenset[str]:
    """The kinds of loss that the run may have had."""
    kinds = releases.losses(version, run.architecture, run.endings)
    if run.trainer not in ("", "SFT", None):  # a mean of the trainer's own, which it may or may not declare
        return frozenset({MEAN} if kinds == {MEAN} else {MEAN, MEAN_WITH_KWARGS})
    if run.uses("label_smoothing_factor") and MEAN not in kinds:
        return frozenset({COUNTED if _SMOOTHER_COUNTS.covers(version) else MEAN_WITH_KWARGS})
    if run.uses("use_liger_kernel") or run.folder.config.get("auto_map"):  # another forward than the release's
        return releases.losses(version, "")
    return kinds


def possible(run: Run, version: str) -> set[Factors] | None:
    """The factors that the run may have had; None if they cannot be told."""
    if run.accumulation is None:
        return None
    if run.runs_on("DEEPSPEED", "XLA", "TPU", "MEGATRON_LM") and Span("4.46.0").covers(version):
        return {Factors()} if run.accumulation == 1 and not run.uses("average_tokens_across_devices") else None
    return {_factors(run, version, kind, run.accumulation) for kind in losses(run, version)}


def _factors(run: Run, version: str, kind: str, steps: int) -> Factors:
    quirks, accepts = _quirks(version), kind != MEAN
    facts = accepts, accepts or not quirks.counts_only_for_model, False  # no compute_loss_func
    gradient = logged = 1.0
    if quirks.undoes_accelerate:
        gradient *= steps
    elif quirks.takes_as_mean(*facts):
        gradient, logged = 1 / steps if quirks.divides_gradient else 1, 1 / steps
    if any(span.covers(version) for span in _ACCELERATE_DIVIDES):
        gradient /= steps
    means = 1  # how many of them add up to a step's loss
    if kind != COUNTED or quirks.drops_count:
        replicas = run.gpus if quirks.multiplies_by_gpus and run.gpus > 1 else run.ranks or 1
        means = steps * (replicas if run.uses("average_tokens_across_devices") and quirks.multiplies(*facts) else 1)
    return Factors(float(f"{gradient * means:.9g}"), float(f"{logged * means:.9g}"))
