"""Put each head's output on the meta device, as the last GPU of a split model would hold it."""

from __future__ import annotations

from typing import Any

import torch

from compatfix.probes import Finding, any_of, crash
from compatfix.probes.kit import data, models


def _split(head: str, layer: str, classes: int = 3, **labels: Any) -> str | None:
    model = models.llama(head, num_labels=classes)
    getattr(model, layer).register_forward_hook(lambda module, inputs, output: output.to("meta"))
    error = crash(lambda: model(input_ids=data.collate(data.tokens(2))["input_ids"], **labels), "device")
    return error and "tensors on two devices"


def probe() -> Finding:
    if not models.has_shared_losses():
        return Finding(False, "this release has no shared loss functions")
    places, tokens = torch.tensor([1, 2]), data.collate(data.tokens(2))["labels"]
    faults = {
        "single-label": _split("ForSequenceClassification", "score", labels=places),
        "multi-label": _split("ForSequenceClassification", "score", labels=torch.ones(2, 3)),
        "regression": _split("ForSequenceClassification", "score", classes=1, labels=torch.ones(2)),
        "token classification": _split("ForTokenClassification", "score", labels=tokens % 3),
        "question answering": _split(
            "ForQuestionAnswering", "qa_outputs", start_positions=places, end_positions=places
        ),
        "token count": _split("ForCausalLM", "lm_head", labels=tokens, num_items_in_batch=torch.tensor([18])),
    }
    return any_of(faults, "all six losses are computed on the logits' device")
