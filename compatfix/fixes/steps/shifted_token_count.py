"""Trainer counts other labels than the loss scores.

A causal loss scores `labels[..., 1:]`. 4.46.0 and 4.46.1 count those for every model, later releases count all of
`labels`, and from 5.10 the choice goes by the class's name. The mechanism in `scaling` sees what the loss was given.
"""

from compatfix.core.fix import Fix, issue
from compatfix.core.versions import Span
from compatfix.training import scaling

FIX = Fix(
    id=scaling.TOKEN_COUNT,
    severity="wrong-scale",
    summary="Trainer divides the loss by a wrong token count, so loss and gradient are too small or too large.",
    symptom="From 4.46.2 to 5.9 the loss of a causal model is too small by one token per sequence, and from 4.57 the "
    "eval loss too. 4.46.0-4.46.1 drop a token per sequence for models that do not shift. From 5.10, models "
    "whose name does not say ForCausalLM, such as GPT-2, and prompt tuning are still miscounted.",
    remedy="The model's own loss is divided by its number of loss tokens, over all ranks where Trainer gathers them. A "
    "custom loss keeps the unpatched num_items_in_batch unless you set trainer.loss_shifts_labels.",
    upstream=issue(46204),
    affects=({"transformers": Span("4.46.0")},),
    bites_if=[["miscounted"]],
    hooks=scaling.HOOKS,
    changes_numbers=True,
)
