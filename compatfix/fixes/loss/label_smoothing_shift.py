"""Label smoothing shifts the labels only if the model's class name is in the causal-LM mapping."""

from __future__ import annotations

from typing import Any

from compatfix.core.record import Fix, Hook, source
from compatfix.core.versions import Span
from compatfix.runtime import functions, messages, models
from compatfix.runtime.patching import Patcher, Shadow


class _Shifting:
    """Stands in for the label smoother during one call."""

    def __init__(self, smoother: Any) -> None:
        self.__wrapped__ = smoother

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __call__(self, outputs: Any, labels: Any, shift_labels: bool = False, **options: Any) -> Any:
        logits = outputs["logits"] if isinstance(outputs, dict) else outputs[0]
        per_token = labels.dim() > 1 and logits.shape[:-1] == labels.shape
        if per_token and not shift_labels:
            messages.acted(
                FIX.id,
                "Label smoothing compared each position with its own token",
                "it now compares it with the next token",
            )
        return self.__wrapped__(outputs, labels, shift_labels=shift_labels or per_token, **options)


def _shifting(stock: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    smoother = trainer.label_smoother
    if smoother is None or not functions.is_upstream(type(functions.bare(smoother)).__call__):
        return stock(trainer, *args, **kwargs)
    model = models.unwrap(trainer.model)
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False) or models.token_loss(model) != "shifted":
        return stock(trainer, *args, **kwargs)
    with Shadow(trainer, "label_smoother", _Shifting(smoother)):
        return stock(trainer, *args, **kwargs)


def _patch(patcher: Patcher, trainer_module: Any) -> None:
    patcher.wrap(trainer_module.Trainer, "compute_loss", _shifting)


def _patch_seq2seq(patcher: Patcher, module: Any) -> None:
    patcher.wrap(module.Seq2SeqTrainer, "prediction_step", _shifting)  # with generation it calls the smoother itself


FIX = Fix(
    id="label-smoothing-shift",
    severity="wrong-training",
    summary="With label smoothing, Llava and other decoders outside the causal-LM list learn to copy their input.",
    symptom="With label_smoothing_factor > 0 the loss falls very fast and the model repeats itself. Subclasses of "
    "causal models are affected too, since Trainer goes by the class's name.",
    remedy="The smoothed loss shifts the labels whenever the model's own loss does.",
    upstream=source("transformers", "5.27.1", "trainer.py"),
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["label-smoothing", "unlisted-decoder"]],
    hooks=(Hook("transformers.trainer", _patch), Hook("transformers.trainer_seq2seq", _patch_seq2seq)),
    changes_numbers=True,
)
