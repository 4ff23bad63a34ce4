"""Some models line their logits up with the labels, and then call the causal loss, which shifts them again."""

from __future__ import annotations

import functools
from typing import Any

from compatfix.core import functions, messages, source
from compatfix.core.calls import ARITHMETIC
from compatfix.core.fix import Fix, Hook, issue
from compatfix.core.patching import Patcher
from compatfix.core.versions import Span, loaded_in

MODELS = {
    "VisionEncoderDecoderModel": Span("4.50.0", "5.0.0"),
    "GitForCausalLM": Span("4.48.3", "5.15.0"),
    "MoonshineForConditionalGeneration": Span("4.48.0", "5.13.0"),
    "MoonshineStreamingForConditionalGeneration": Span("5.2.0", "5.13.0"),
    "Florence2ForConditionalGeneration": Span("4.56.0", "5.13.0"),
    "CohereAsrForConditionalGeneration": Span("5.4.0", "5.15.0"),
    "PPFormulaNetForConditionalGeneration": Span("5.8.0", "5.15.0"),
    "MoshiForCausalLM": Span("4.48.3", "5.17.0"),
}


@functions.compile_time
def _is_aligned(model_class: type) -> bool:
    """Whether the `forward` that calls this class's loss is one in the table; a subclass's own is not."""
    forward = functions.innermost(source.loss_forward(model_class))
    if forward is None or functions.package_of(forward) != "transformers":
        return False
    span = MODELS.get(forward.__qualname__.partition(".")[0])
    return span is not None and loaded_in("transformers", span)


def _patch(patcher: Patcher, modeling_utils: Any) -> None:
    losses = modeling_utils.LOSS_MAPPING
    causal, in_place = losses["ForCausalLM"], losses["ForMaskedLM"]

    @functools.wraps(in_place)
    def aligned(logits: Any, labels: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("shift_labels") is not None:  # the caller's way round the bug
            return causal(logits, labels, *args, **kwargs)
        messages.helped(FIX.id, ARITHMETIC)
        return in_place(logits.contiguous(), labels.contiguous(), *args, **kwargs)

    def getter(stock: Any, model: Any) -> Any:
        loss = stock(model)
        return aligned if loss is causal and _is_aligned(type(model)) else loss

    patcher.wrap_property(modeling_utils.PreTrainedModel, "loss_function", getter)


FIX = Fix(
    id="labels-shifted-twice",
    severity="wrong-training",
    summary="TrOCR, Donut, Git, Moonshine and some others learn the token after the next one.",
    symptom="The loss falls, but the fine-tuned model skips tokens or emits nonsense. Affected: "
    + "; ".join(f"{name} on {span.describe('transformers').split()[1]}" for name, span in MODELS.items())
    + ".",
    remedy="These models' labels are no longer shifted a second time.",
    upstream=issue(40111),
    affects=({"transformers": Span("4.48.0", "5.17.0")},),
    bites_if=[["shifts-twice"]],
    hooks=(Hook("transformers.modeling_utils", _patch),),
    changes_numbers=True,
)
