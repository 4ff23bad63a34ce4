"""Trainer multiplies an evaluation loss by the number of ranks, although it was not counted over them."""

from compatfix.core.fix import Fix, issue
from compatfix.core.versions import Span
from compatfix.training import scaling

FIX = Fix(
    id=scaling.EVAL_RANKS,
    severity="wrong-scale",
    summary="On several ranks, the eval loss is multiplied by the number of ranks.",
    symptom="With average_tokens_across_devices, eval_loss grows with the number of GPUs: for causal models on "
    "4.46.2-4.48.3, and from 4.57 for models that take **kwargs and return a plain mean, such as classifiers.",
    remedy="The factor is kept only on the part of a loss that was divided by the count of all ranks.",
    upstream=issue(35078),
    affects=({"transformers": Span("4.46.2", "4.49.0")}, {"transformers": Span("4.57.0")}),
    bites_if=[["several-ranks", "evaluated", "tokens-averaged", "eval-loss-multiplied"]],
    hooks=scaling.HOOKS,
    stand_in="two gloo ranks on the CPU",
    changes_numbers=True,
)
