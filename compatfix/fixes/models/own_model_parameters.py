"""transformers 4 turns `torch.nn.init` off while it builds a model, and from 4.51 a parameter also loses the value that
it was made with. See `loading.construction`.
"""

from __future__ import annotations

from compatfix.core.fix import Fix, issue
from compatfix.core.versions import Span
from compatfix.files.loading import own_models

FIX = Fix(
    id=own_models.PARAMETERS,
    severity="wrong-training",
    summary="from_pretrained leaves a new parameter of your own model as uninitialized memory.",
    symptom='It is listed as "newly initialized" or missing. The loss is NaN or huge, and differs between runs.',
    remedy="A parameter that neither the checkpoint nor _init_weights sets gets the value that __init__ gives it.",
    upstream=issue(35437),
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["own-model", "own-parameters"]],
    hooks=own_models.hooks(own_models.PARAMETERS),
    changes_numbers=True,
    only_if="your own model adds a parameter or a layer that _init_weights does not know, such as a gate or a CRF",
)
