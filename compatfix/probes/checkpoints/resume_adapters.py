"""Load the best checkpoint of an adapter that is not named "default"."""

from __future__ import annotations

import tempfile

import peft
import torch

from compatfix.probes import Finding
from compatfix.probes.kit import models, training


def probe() -> Finding:
    model = peft.get_peft_model(models.llama(), peft.LoraConfig(target_modules=["q_proj"]), adapter_name="mine")
    weight = next(one for name, one in model.named_parameters() if "lora_B" in name)
    trainer = training.trainer_for(model, None)
    trainer.state.best_model_checkpoint = tempfile.mkdtemp()
    trainer.save_model(trainer.state.best_model_checkpoint)
    torch.nn.init.ones_(weight)
    trainer._load_best_model()
    return Finding(bool(weight.any()), f"the adapter ends with its {'last' if weight.any() else 'best'} weights")
