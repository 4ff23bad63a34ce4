"""Whose code computes a trainer's loss, and what that code declares about it. Nothing here runs the model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from compatfix.core import code, declarations, functions, models
from compatfix.core.protocols import Module, Trainer
from compatfix.core.versions import Span, loaded_in
from compatfix.training.scaling import FLAG, REASSIGNED

_LIBRARIES = ("torch", "transformers", "accelerate", "deepspeed", "peft", "trl", "compatfix")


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


class Owners:
    """Read once, at the start of a run."""

    def __init__(self, trainer: Trainer) -> None:
        self.model = model = models.unwrap(trainer.model)
        self.parts = models.pretrained_parts(model)
        self.scoring = [part for part in self.parts if "labels" in functions.names(part.forward)]
        self.library_model = all(map(models.computes_upstreams_loss, (model, *self.scoring)))
        self.compute_loss = trainer.compute_loss
        self.overridden = not functions.is_upstream(trainer.compute_loss)
        self.own_step = not functions.is_upstream(trainer.training_step)
        self.only_moves_inputs = functions.is_upstream(trainer._prepare_inputs)
        self.hooked = not all(map(is_a_librarys, model._forward_hooks.values()))
        self.users_code = self.overridden or self.hooked or not self.library_model
        self.known = _known(trainer.compute_loss)
        parents = (
            _known(vars(parent)["compute_loss"]) for parent in type(trainer).__mro__ if "compute_loss" in vars(parent)
        )
        self.extends_counted = any(parent and parent.divides_by_count for parent in parents)
        self.library_trainer = _package(trainer.compute_loss) in ("trl", "llamafactory")
        self.loss_func = getattr(trainer, "compute_loss_func", None)
        self.scaled: bool | None = getattr(trainer, "loss_is_scaled_for_ga", None)
        own_loss = self.users_code and not self.known and not self.library_trainer and self.loss_func is None
        # A variable speaks of the user's own loss, so it says nothing of a library's that the user's code hands back.
        self.scaled_by_variable = declarations.read(declarations.LOSS) if own_loss and self.scaled is None else None
        self.opted_out = _opted_out(trainer, model)
        declared = (getattr(owner, "loss_shifts_labels", None) for owner in (trainer, self.loss_func, model))
        self.shifts: bool | None = next((one for one in declared if one is not None), self.known and self.known.shifts)
        if self.shifts is None and _is_trls_dft(self.loss_func):
            self.shifts = True
        if self.shifts is None and (own_loss or callable(self.loss_func)):
            self.shifts = declarations.read(declarations.SHIFTS)
        adapters = getattr(trainer.model, "peft_config", None)
        self.adalora = isinstance(adapters, dict) and any(
            hasattr(adapter, "orth_reg_weight") for adapter in adapters.values()
        )
        self.name = f"{type(trainer).__name__}.compute_loss" if self.overridden else f"{type(model).__name__}'s loss"
        if callable(self.loss_func) and not self.overridden:
            self.name = "compute_loss_func"

    @property
    def declared(self) -> bool | None:
        """Whether the user's own loss is said to be scaled for accumulation."""
        return self.scaled_by_variable if self.scaled is None else self.scaled

    def model_code(self) -> list[Callable[..., Any]]:
        """The functions of the user's own that may compute the model's loss."""
        module = self.model._modules.get("loss_function")
        assigned = (vars(self.model).get("_loss_function"), getattr(type(self.model), "loss_function", None))
        found = (self.model.forward, module.forward if module is not None else None, *assigned)
        return [one for one in found if callable(one) and not functions.is_upstream(one)]


def own_methods(instance: object, name: str | None = None) -> list[Any]:
    """The methods, or those of one name, that an object has from classes other than a library's."""
    members = (pair for parent in type(instance).__mro__ for pair in vars(parent).items() if name in (None, pair[0]))
    methods = (one.fget if isinstance(one, property) else one for _, one in members)
    return [
        method for method in methods if functions.innermost(method) and not functions.is_upstream(method, _LIBRARIES)
    ]


def runs_own_backward(trainer: Trainer) -> bool:
    """Whether a `training_step` of the user's own calls `backward`."""
    return any("backward" in code.words(method) for method in own_methods(trainer, "training_step"))


def is_a_librarys(hook: Callable[..., Any]) -> bool:
    """Whether a function was written in one of the libraries that we know."""
    function = functions.innermost(hook)
    return function is not None and functions.package_of(function) in _LIBRARIES


def _opted_out(trainer: Trainer, model: Module) -> bool:
    """Whether somebody said that the loss takes no count, as opposed to Trainer guessing it from a signature."""
    if any(getattr(owner, "accepts_loss_kwargs", None) is False for owner in (model, trainer.model)):
        return True
    if getattr(type(trainer), FLAG, None) is False:
        return True
    if getattr(trainer, FLAG, True):
        return False
    if REASSIGNED in vars(trainer) or not loaded_in("transformers", Span("4.46.0")):
        return True
    # From 4.47 Trainer's own guess is True for any **kwargs.
    return loaded_in("transformers", Span("4.47.0")) and functions.takes_any_keyword(model.forward)


def _package(compute_loss: Callable[..., Any]) -> str | None:
    """The package that the method is from, unless other code has wrapped it."""
    packages = {functions.package_of(layer) for layer in functions.layers(compute_loss)} - {"transformers", "compatfix"}
    return packages.pop() if len(packages) == 1 else None


def _is_trls_dft(loss_func: Any) -> bool:
    """From TRL 0.23, SFTTrainer makes this next-token loss its `compute_loss_func`."""
    return _package(loss_func) == "trl" and functions.innermost(loss_func).__name__ == "dft_loss"


def _known(compute_loss: Callable[..., Any]) -> Known | None:
    package = _package(compute_loss)
    if package is None:
        return None
    owner = functions.innermost(compute_loss).__qualname__.partition(".")[0]
    matching = (one for one in _KNOWN if one.package == package and owner in one.classes)
    return next((one for one in matching if loaded_in(package, one.releases)), None)
