"""By what factor a release multiplied a run's gradient and logged loss, from the table that the fix itself uses."""

from __future__ import annotations

from typing import NamedTuple

from compatfix.core.versions import Span
from compatfix.doctor.folders import releases
from compatfix.doctor.folders.releases import COUNTED, MEAN, MEAN_WITH_KWARGS
from compatfix.doctor.folders.run import SavedRun
from compatfix.training.scaling import quirks

_ACCELERATE_DIVIDES = (Span(fixed="4.46.2"), Span("5.2.0", "5.5.4"))
_SMOOTHER_COUNTS = Span("5.15.0")


class Factors(NamedTuple):
    """1 is right."""

    gradient: float = 1
    logged: float = 1


def losses(run: SavedRun, version: str) -> frozenset[str]:
    """The kinds of loss that the run may have had."""
    kinds = releases.losses(version, run.architecture, run.endings)
    if run.trainer not in ("", "SFT", None):  # a mean of the trainer's own, which it may or may not declare
        return frozenset({MEAN} if kinds == {MEAN} else {MEAN, MEAN_WITH_KWARGS})
    if run.uses("label_smoothing_factor") and MEAN not in kinds:
        return frozenset({COUNTED if _SMOOTHER_COUNTS.covers(version) else MEAN_WITH_KWARGS})
    if run.uses("use_liger_kernel") or run.folder.config.get("auto_map"):  # another forward than the release's
        return releases.losses(version, "")
    return kinds


def possible(run: SavedRun, version: str) -> set[Factors] | None:
    """The factors that the run may have had; None if they cannot be told."""
    if run.accumulation is None:
        return None
    if run.runs_on("DEEPSPEED", "XLA", "TPU", "MEGATRON_LM") and Span("4.46.0").covers(version):
        return {Factors()} if run.accumulation == 1 and not run.uses("average_tokens_across_devices") else None
    return {_factors(run, version, kind, run.accumulation) for kind in losses(run, version)}


def _factors(run: SavedRun, version: str, kind: str, steps: int) -> Factors:
    release, accepts = quirks.of(version), kind != MEAN
    counted, averages = accepts or not release.counts_only_for_model, bool(run.uses("average_tokens_across_devices"))
    setting = quirks.Setting(steps, steps, accepts, counted, averages=averages, processes=run.ranks or 1, gpus=run.gpus)
    gradient, logged = release.scales(setting)
    if any(span.covers(version) for span in _ACCELERATE_DIVIDES):
        gradient /= steps
    # How many of them add up to a step's loss.
    means = steps * release.multiplier(setting) if kind != COUNTED or release.drops_count else 1
    return Factors(float(f"{gradient * means:.9g}"), float(f"{logged * means:.9g}"))
