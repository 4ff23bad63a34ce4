"""Train an adapter on a model without its head, and load it on the model with the head."""

from __future__ import annotations

import peft

from compatfix.probes import Finding
from compatfix.probes.kit import folders, models


def probe() -> Finding:
    trained = peft.get_peft_model(
        models.llama("Model"), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    )
    loaded = peft.PeftModel.from_pretrained(models.llama(), folders.saved(trained))
    one, other = (
        [weight for name, weight in model.named_parameters() if "lora_" in name] for model in (trained, loaded)
    )
    lost = sum(not saved.equal(now) for saved, now in zip(one, other))
    return Finding(bool(lost), f"{lost} of the adapter's {len(one)} tensors are not loaded")
