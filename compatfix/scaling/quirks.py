"""What each release of transformers does to a loss between the model and `backward`."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from compatfix.core.versions import Span, loaded_in
from compatfix.runtime.protocols import Trainer

# One of Trainer's own tests. It is given whether the model accepts num_items_in_batch, whether there is a count, and
# whether there is a compute_loss_func.
Rule = Callable[[bool, bool, bool], bool]


class Quirks(NamedTuple):
    """One release's behaviour. The defaults are those before 4.46."""

    since: str = "0"
    draws_windows: bool = False  # otherwise it draws one micro-batch at a time, and a window can span epochs
    rounds_steps_down: bool = True  # in planning an epoch that the accumulation steps do not divide
    # When training_step takes the loss for a micro-batch's mean, and whether it then divides more than the log.
    takes_as_mean: Rule = lambda *_: True
    divides_gradient: bool = False
    divides_by_window: bool = False  # by the micro-batches that it drew, not by gradient_accumulation_steps
    reads_declaration: bool = False  # loss_is_scaled_for_ga
    undoes_accelerate: bool = False  # it multiplies by the steps that accelerate will divide by
    # When compute_loss multiplies by the ranks, under average_tokens_across_devices, and by what instead.
    multiplies: Rule = lambda *_: False
    multiplies_by_gpus: bool = False
    tensor_ranks: Callable[[Trainer], int] = lambda trainer: 1
    always_shifts_count: bool = False
    drops_count: bool = False  # training_step keeps the count from compute_loss
    counts_only_for_model: bool = False  # and not for a compute_loss_func
    counts_in_evaluation: bool = False

    def is_mean(self, trainer: Trainer, count: object) -> bool:
        """Whether `training_step` takes the loss for one micro-batch's mean."""
        declared = trainer.loss_is_scaled_for_ga if self.reads_declaration else None
        return _holds(self.takes_as_mean, trainer, count) if declared is None else not declared

    def scales(self, trainer: Trainer, count: object) -> tuple[float, float]:
        """What `training_step` multiplies the loss by: for `backward`, and for the log."""
        steps = trainer.args.gradient_accumulation_steps
        if self.undoes_accelerate:
            return steps, 1
        if not self.is_mean(trainer, count):
            return 1, 1
        part = 1 / (trainer.current_gradient_accumulation_steps if self.divides_by_window else steps)
        return part if self.divides_gradient else 1, part

    def multiplier(self, trainer: Trainer, count: object) -> int:
        """What `compute_loss` multiplies by, to undo the averaging of gradients over the ranks."""
        if not averages_tokens(trainer) or not _holds(self.multiplies, trainer, count):
            return 1
        if self.multiplies_by_gpus and trainer.args.n_gpu > 1:
            return trainer.args.n_gpu
        return trainer.accelerator.num_processes // self.tensor_ranks(trainer)


def averages_tokens(trainer: Trainer) -> bool:
    """Whether the user asks for one mean over the targets of all ranks."""
    return bool(getattr(trainer.args, "average_tokens_across_devices", False))


def _configured_tensor_ranks(trainer: Trainer) -> int:
    return getattr(getattr(trainer.accelerator, "parallelism_config", None), "tp_size", 1)


def _holds(rule: Rule, trainer: Trainer, count: object) -> bool:
    accepts, func = getattr(trainer, "model_accepts_loss_kwargs", False), getattr(trainer, "compute_loss_func", None)
    return rule(accepts, count is not None, func is not None)


# Each row holds what changed in that release. The first micro-batch of a run checks `scales` against the real step.
_CHANGES: dict[str, dict[str, object]] = {
    "4.46.0": {
        "draws_windows": True,
        "takes_as_mean": lambda *_: False,
        "undoes_accelerate": True,
        "always_shifts_count": True,
    },
    "4.46.2": {
        "takes_as_mean": lambda accepts, counted, func: not counted,
        "undoes_accelerate": False,
        "always_shifts_count": False,
        "multiplies": lambda accepts, counted, func: accepts,
        "counts_only_for_model": True,
    },
    "4.46.3": {"counts_only_for_model": False},
    "4.47.0": {"drops_count": True, "counts_only_for_model": True},
    "4.47.1": {"drops_count": False, "counts_only_for_model": False},
    "4.48.0": {"drops_count": True, "counts_only_for_model": True, "divides_gradient": True},
    "4.48.1": {
        "drops_count": False,
        "counts_only_for_model": False,
        "takes_as_mean": lambda accepts, counted, func: not accepts and not func,
    },
    "4.49.0": {"multiplies": lambda accepts, counted, func: counted and (accepts or func)},
    "4.52.0": {"rounds_steps_down": False},
    "4.53.0": {"takes_as_mean": lambda accepts, counted, func: not (accepts and counted) and not func},
    "4.55.0": {"divides_by_window": True},
    "4.57.0": {"multiplies_by_gpus": True, "counts_in_evaluation": True},
    "5.10.0": {"tensor_ranks": _configured_tensor_ranks},
    "5.19.0": {"reads_declaration": True, "tensor_ranks": lambda trainer: trainer.get_tp_size()},
}


def loaded() -> Quirks:
    """Those of the release that is imported."""
    quirks = Quirks()
    for since, changes in _CHANGES.items():
        if loaded_in("transformers", Span(since)):
            quirks = quirks._replace(since=since, **changes)  # type: ignore[arg-type]
    return quirks
