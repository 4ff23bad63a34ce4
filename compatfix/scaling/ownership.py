"""What a trainer, its model or its library declares about the loss that it returns."""

from __future__ import annotations

from typing import Any, NamedTuple

from compatfix.core.versions import Span, loaded_in
from compatfix.runtime import functions
from compatfix.runtime.patching import Patcher

_FLAG = "model_accepts_loss_kwargs"
_REASSIGNED = "_compatfix_loss_kwargs_declared"


class Known(NamedTuple):
    """Trainers of another library whose `compute_loss` declares nothing itself."""

    package: str
    releases: Span
    classes: tuple[str, ...]
    divides_by_count: bool = False  # otherwise it returns a plain mean
    shifts: bool | None = None


_KNOWN = (
    Known("trl", Span(fixed="0.14.0"), ("CPOTrainer", "KTOTrainer", "BCOTrainer")),
    Known("trl", Span(fixed="0.20.0"), ("ORPOTrainer",)),
    Known("trl", Span(fixed="1.5.0"), ("DPOTrainer", "RewardTrainer")),
    Known("trl", Span("1.15.0"), ("SFTTrainer",), divides_by_count=True, shifts=True),
    Known(
        "sentence_transformers",
        Span("3.0.0", "7.0.0"),
        ("SentenceTransformerTrainer", "CrossEncoderTrainer", "SparseEncoderTrainer", "BaseTrainer"),
    ),
)


class Ownership:
    """The declarations, read once at the start of a run."""

    def __init__(self, trainer: Any, model: Any) -> None:
        function = getattr(trainer, "compute_loss_func", None)
        self.overridden = not functions.is_upstream(trainer.compute_loss)
        self.has_loss_func = function is not None
        self.scaled: bool | None = getattr(trainer, "loss_is_scaled_for_ga", None)
        self.opted_out = _opted_out(trainer, model)
        self.literals = functions.literals(trainer.compute_loss if self.overridden else model.forward)
        self.known = _known(trainer.compute_loss)
        declared = (getattr(owner, "loss_shifts_labels", None) for owner in (trainer, function, model))
        self.shifts: bool | None = next((one for one in declared if one is not None), self.known and self.known.shifts)
        self.name = f"{type(trainer).__name__}.compute_loss" if self.overridden else f"{type(model).__name__}'s loss"
        if callable(function) and not self.overridden:
            self.name = "compute_loss_func"


def _opted_out(trainer: Any, model: Any) -> bool:
    """Whether somebody said that the loss takes no count, as opposed to Trainer guessing it from a signature."""
    if any(getattr(owner, "accepts_loss_kwargs", None) is False for owner in (model, trainer.model)):
        return True
    if getattr(type(trainer), _FLAG, None) is False:
        return True
    if getattr(trainer, _FLAG, True):
        return False
    if _REASSIGNED in vars(trainer) or not loaded_in("transformers", Span("4.46.0")):
        return True
    # A trainer that was made before apply(): from 4.47 Trainer's own guess is True for any **kwargs.
    return loaded_in("transformers", Span("4.47.0")) and functions.takes_any_keyword(model.forward)


def _known(compute_loss: Any) -> Known | None:
    function = functions.innermost(compute_loss)
    if function is None:
        return None
    package, owner = functions.package_of(function), function.__qualname__.partition(".")[0]
    matching = (one for one in _KNOWN if one.package == package and owner in one.classes)
    return next((one for one in matching if loaded_in(package, one.releases)), None)


def install(patcher: Patcher, trainer_class: Any) -> None:
    """Notice when `model_accepts_loss_kwargs` is assigned a second time: the first is Trainer's guess."""

    def get(trainer: Any) -> Any:
        try:
            return vars(trainer)[_FLAG]
        except KeyError:
            raise AttributeError(_FLAG) from None

    def assign(trainer: Any, value: Any) -> None:
        if _FLAG in vars(trainer):
            vars(trainer)[_REASSIGNED] = True
        vars(trainer)[_FLAG] = value

    if loaded_in("transformers", Span("4.46.0")):
        patcher.set(trainer_class, _FLAG, property(get, assign, lambda trainer: vars(trainer).pop(_FLAG)))
