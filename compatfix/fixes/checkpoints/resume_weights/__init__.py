"""Saving writes a model's hub key names, and Trainer loads them back unconverted and non-strictly.

Upstream still finds, checks and reads the files. Only what it passes to `load_state_dict` is converted.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from compatfix import runs
from compatfix.core.record import Fix, Hook, issue
from compatfix.core.versions import Span
from compatfix.errors import NotRestoredError
from compatfix.fixes.checkpoints.resume_weights.conversion import check_upstream
from compatfix.runtime import functions, messages
from compatfix.runtime.patching import Patcher, intercept


def _own_method(trainer: Any, loading: str) -> str | None:
    """A method of the user's that may leave tensors out of a checkpoint, or load them separately."""
    methods = [(trainer, name) for name in (loading, "_save", "_save_checkpoint", "save_model")]
    for owner, name in [*methods, (trainer.model, "save_pretrained")]:
        function = functions.innermost(getattr(type(owner), name, None))
        if function and functions.package_of(function) not in ("transformers", "trl"):
            return f"{type(owner).__name__}.{name}"
    return None


def _listed(names: list[str]) -> str:
    return ", ".join(names[:10]) + (f" and {len(names) - 10} more" if len(names) > 10 else "")


def _tell(lost: list[str], homeless: list[str], own_method: str | None) -> None:
    message = f"the checkpoint has no value for these trainable tensors: {_listed(lost)}."
    if own_method:
        messages.say_once(f"{message} That is taken to be on purpose, since {own_method} is your own.")
    elif homeless:
        raise NotRestoredError(
            f"{message} These of its tensors found no place in the model: {_listed(homeless)}. "
            f"To go on without them, exclude the fix {FIX.id!r}."
        )
    else:
        messages.say_once(f"{message} They were never saved, and keep the values that they have now.")


def _loading(stock: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    from compatfix.fixes.checkpoints.resume_weights.loading import Loader

    model = trainer.model
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or hasattr(model, "peft_config"):
        return stock(trainer, *args, **kwargs)  # they save under their own names, and have their own loaders
    resumed_from = args[0] if args else kwargs.get("resume_from_checkpoint")
    loader = Loader(model, str(resumed_from or trainer.state.best_model_checkpoint))

    def after_load(issue_warnings: Any, result: Any) -> None:
        if not loader.used:
            return issue_warnings(result)  # type: ignore[no-any-return]
        issue_warnings(loader.finish())
        if loader.converted:
            messages.acted(FIX.id)
        if lost := loader.trainable_but_missing():
            _tell(lost, loader.without_a_place(), _own_method(trainer, stock.__name__))

    with ExitStack() as stack:
        stack.enter_context(intercept(model, "load_state_dict", loader.load))
        stack.enter_context(intercept(trainer, "_issue_warnings_after_load", after_load))
        return stock(trainer, *args, **kwargs)


def _start(run: runs.Run) -> None:
    if run.trainer.is_fsdp_enabled or run.trainer.is_deepspeed_enabled:
        runs.stand_aside([FIX.id], "FSDP and DeepSpeed load their own checkpoints rightly", quietly=True)


def _patch(patcher: Patcher, trainer_module: Any) -> None:
    check_upstream(trainer_module.Trainer)
    patcher.wrap(trainer_module.Trainer, "_load_from_checkpoint", _loading)
    patcher.wrap(trainer_module.Trainer, "_load_best_model", _loading)


FIX = Fix(
    id="resume-weights",
    severity="lost-work",
    summary="resume_from_checkpoint and load_best_model_at_end do not restore the trained weights of some models.",
    symptom='At most a warning, "There were missing keys in the checkpoint model loaded", and training goes on from '
    "the initial weights. Vision-language models from 4.52.4, mixtures of experts from 5.0, and later ViT and others.",
    errors=["There were missing keys in the checkpoint model loaded"],
    remedy="Keys and tensors are converted as from_pretrained converts them. If a saved tensor still finds no place "
    "and a trainable one has no value, the run stops with an error that names them. What is saved does not change.",
    upstream=issue(43701),
    affects=({"transformers": Span("4.52.4")},),
    bites_if=[["resumed", "renamed-weights"], ["best-model-loaded", "renamed-weights"]],
    hooks=(Hook("transformers.trainer", _patch), *runs.subscribe("resume-weights", _start)),
    changes_numbers=True,
    only_if="you resume or load the best model, and the model is saved under other names than it has",
)
