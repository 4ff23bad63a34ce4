"""Put an adapter on a classifier whose checkpoint has no pooler, save it and load it."""

from __future__ import annotations

import peft
import torch
import transformers

from compatfix.probes import Finding
from compatfix.probes.kit import folders, models


def probe() -> Finding:
    base, load = folders.saved(models.bert("ForMaskedLM")), transformers.BertForSequenceClassification.from_pretrained
    model = peft.get_peft_model(load(base), peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query"]))
    again = peft.PeftModel.from_pretrained(load(base), folders.saved(model))
    before, after = (one.eval()(input_ids=torch.arange(3, 9)[None]).logits for one in (model, again))
    lost = not torch.allclose(before, after, atol=1e-6)
    return Finding(lost, f"{'the pooler' if lost else 'no tensor'} is randomly reinitialized")
