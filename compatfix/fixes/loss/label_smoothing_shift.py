"""Label smoothing shifts the labels only if the model's class name is in the causal-LM mapping."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from compatfix.core import functions, gate, messages, models
from compatfix.core.calls import ARITHMETIC, Call
from compatfix.core.fix import Fix, source
from compatfix.core.patching import intercept
from compatfix.core.protocols import Tensor
from compatfix.core.versions import Span


def _smooth(
    stock: Callable[..., Tensor], /, outputs: Any, labels: Tensor, shift_labels: bool = False, **options: Any
) -> Tensor:
    logits = outputs["logits"] if isinstance(outputs, dict) else outputs[0]
    if not shift_labels and labels.dim() > 1 and logits.shape[:-1] == labels.shape:
        was, now = "Label smoothing compared each position with its own token", "it now compares it with the next token"
        messages.acted(FIX.id, was, now, ARITHMETIC)
        shift_labels = True
    return stock(outputs, labels, shift_labels=shift_labels, **options)


def _shift(call: Call) -> None:
    smoother = call.instance.label_smoother
    if smoother is not None and functions.is_upstream(type(functions.bare(smoother)).__call__):
        model = models.unwrap(call.instance.model)
        is_seq2seq = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        if not is_seq2seq and models.token_loss(model) == "shifted":
            call.enter(intercept(call.instance, "label_smoother", _smooth, FIX.id))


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
    hooks=(
        gate.before("transformers.trainer:Trainer.compute_loss", _shift),
        gate.before(
            "transformers.trainer_seq2seq:Seq2SeqTrainer.prediction_step", _shift
        ),  # it may call the smoother itself
    ),
    changes_numbers=True,
)
