"""Put an adapter on a classifier whose checkpoint has no pooler, save it and load it."""

from __future__ import annotations

import peft
import transformers

from compatfix.probes import Finding
from compatfix.probes.kit import folders, models


def probe() -> Finding:
    base, load = folders.saved(models.bert("ForMaskedLM")), transformers.BertForSequenceClassification.from_pretrained
    model = peft.get_peft_model(load(base), peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query"]))
    again = peft.PeftModel.from_pretrained(load(base), folders.saved(model))
    lost = [name for name in folders.changed(model, again) if "original_module" not in name]
    return Finding(bool(lost), f"{', '.join(lost) or 'no tensor'} is randomly reinitialized")
