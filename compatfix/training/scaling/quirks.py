"""What each release of transformers does to a loss between the model and `backward`."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from compatfix.core.protocols import Trainer
from compatfix.core.versions import Span


class Setting(NamedTuple):
    """All that Trainer's scaling depends on."""

    steps: int = 1  # gradient_accumulation_steps
    drawn: int = 1  # the micro-batches of this window
    accepts: bool = False  # model_accepts_loss_kwargs
    counted: bool = False  # there is a num_items_in_batch
    func: bool = False  # there is a compute_loss_func
    declared: bool | None = None  # loss_is_scaled_for_ga
    averages: bool = False  # average_tokens_across_devices
    processes: int = 1
    gpus: int = 1  # of this process, whether or not the model is spread over them
    tensor_ranks: int = 1  # as far as the release knows of them


class Quirks(NamedTuple):
    """One release's behaviour. The defaults are those before 4.46."""

    since: str = "0"
    draws_windows: bool = False  # otherwise it draws one micro-batch at a time, and a window can span epochs
    # When training_step takes the loss for a micro-batch's mean, and whether it then divides more than the log.
    takes_as_mean: Callable[[Setting], bool] = lambda s: True
    divides_gradient: bool = False
    divides_by_window: bool = False  # by the micro-batches that it drew, not by gradient_accumulation_steps
    reads_declaration: bool = False
    undoes_accelerate: bool = False  # it multiplies by the steps that accelerate will divide by
    # When compute_loss multiplies by the ranks, under average_tokens_across_devices, and by what instead.
    multiplies: Callable[[Setting], bool] = lambda s: False
    multiplies_by_gpus: bool = False
    tensor_ranks: Callable[[Trainer], int] = lambda trainer: 1
    always_shifts_count: bool = False
    drops_count: bool = False  # training_step keeps the count from compute_loss
    counts_only_for_model: bool = False  # and not for a compute_loss_func
    counts_in_evaluation: bool = False

    def setting(self, trainer: Trainer, count: object) -> Setting:
        """The trainer's, for a loss that is given this count."""
        steps = trainer.args.gradient_accumulation_steps
        return Setting(
            steps=steps,
            drawn=getattr(trainer, "current_gradient_accumulation_steps", steps),
            accepts=getattr(trainer, "model_accepts_loss_kwargs", False),
            counted=count is not None,
            func=getattr(trainer, "compute_loss_func", None) is not None,
            declared=getattr(trainer, "loss_is_scaled_for_ga", None),
            averages=bool(getattr(trainer.args, "average_tokens_across_devices", False)),
            processes=trainer.accelerator.num_processes,
            gpus=trainer.args.n_gpu,
            tensor_ranks=self.tensor_ranks(trainer),
        )

    def is_mean(self, setting: Setting) -> bool:
        """Whether `training_step` takes the loss for one micro-batch's mean."""
        declared = setting.declared if self.reads_declaration else None
        return self.takes_as_mean(setting) if declared is None else not declared

    def scales(self, setting: Setting) -> tuple[float, float]:
        """What `training_step` multiplies the loss by: for `backward`, and for the log."""
        if self.undoes_accelerate:
            return setting.steps, 1
        if not self.is_mean(setting):
            return 1, 1
        part = 1 / (setting.drawn if self.divides_by_window else setting.steps)
        return part if self.divides_gradient else 1, part

    def multiplier(self, setting: Setting) -> int:
        """What `compute_loss` multiplies by, to undo the averaging of gradients over the ranks."""
        if not setting.averages or not self.multiplies(setting):
            return 1
        by_gpus = self.multiplies_by_gpus and setting.gpus > 1
        return setting.gpus if by_gpus else setting.processes // setting.tensor_ranks


def _configured_tensor_ranks(trainer: Trainer) -> int:
    return getattr(getattr(trainer.accelerator, "parallelism_config", None), "tp_size", 1)


_AT = "https://github.com/huggingface/transformers/"
_COUNTS = {"drops_count": False, "counts_only_for_model": False}
_WITHHOLDS = {"drops_count": True, "counts_only_for_model": True}

# A release, upstream's change, and what it altered. A run's first micro-batch holds this table against the real step.
CHANGES: list[tuple[str, str, dict[str, Any]]] = [
    ("4.46.0", _AT + "pull/34198", {"draws_windows": True, "takes_as_mean": lambda s: False}),
    ("4.46.0", _AT + "pull/34198", {"undoes_accelerate": True, "always_shifts_count": True}),
    ("4.46.2", _AT + "pull/34373", {"multiplies": lambda s: s.accepts, "always_shifts_count": False}),
    ("4.46.2", _AT + "pull/34511", {"takes_as_mean": lambda s: not s.counted, "undoes_accelerate": False}),
    ("4.46.2", _AT + "compare/v4.46.1...v4.46.2", {"counts_only_for_model": True}),
    ("4.46.3", _AT + "compare/v4.46.2...v4.46.3", _COUNTS),
    ("4.47.0", _AT + "compare/v4.46.3...v4.47.0", _WITHHOLDS),
    ("4.47.1", _AT + "compare/v4.47.0...v4.47.1", _COUNTS),
    ("4.48.0", _AT + "pull/35207", {"divides_gradient": True}),
    ("4.48.0", _AT + "pull/35438", _WITHHOLDS),
    ("4.48.1", _AT + "compare/v4.48.0...v4.48.1", {**_COUNTS, "takes_as_mean": lambda s: not (s.accepts or s.func)}),
    ("4.49.0", _AT + "compare/v4.48.3...v4.49.0", {"multiplies": lambda s: s.counted and (s.accepts or s.func)}),
    ("4.53.0", _AT + "compare/v4.52.4...v4.53.0", {"takes_as_mean": lambda s: not (s.accepts and s.counted or s.func)}),
    ("4.55.0", _AT + "pull/39659", {"divides_by_window": True}),
    ("4.57.0", _AT + "compare/v4.56.2...v4.57.0", {"multiplies_by_gpus": True, "counts_in_evaluation": True}),
    ("5.10.0", _AT + "compare/v5.9.0...v5.10.0", {"tensor_ranks": _configured_tensor_ranks}),
    ("5.19.0", _AT + "compare/v5.18.0...v5.19.0", {"reads_declaration": True}),
    ("5.19.0", _AT + "compare/v5.18.0...v5.19.0", {"tensor_ranks": lambda trainer: trainer.get_tp_size()}),
]


@cache
def of(version: str | None) -> Quirks:
    """Those of a release."""
    quirks = Quirks()
    for since, _, changes in CHANGES:
        if Span(since).covers(version):
            quirks = quirks._replace(since=since, **changes)
    return quirks
