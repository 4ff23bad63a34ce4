"""Replace `state_dict` as alpaca-lora does, save the adapter, and load it back over other values."""

from __future__ import annotations

import importlib
import tempfile

import torch

from compatfix.probes import Finding
from compatfix.probes.kit import models


def probe() -> Finding:
    peft = importlib.import_module("peft")
    model = peft.get_peft_model(
        models.llama(), peft.LoraConfig(target_modules=["q_proj", "v_proj"], lora_alpha=8, lora_dropout=0.0)
    )
    whole = model.state_dict
    model.state_dict = lambda *args, **kwargs: peft.get_peft_model_state_dict(model, whole())
    weight = next(one for name, one in model.named_parameters() if "lora_B" in name)
    with tempfile.TemporaryDirectory() as folder:
        torch.nn.init.ones_(weight)
        model.save_pretrained(folder)
        torch.nn.init.zeros_(weight)
        if hasattr(type(model), "load_adapter"):  # from 0.3.0
            model.load_adapter(folder, "default")
        else:
            peft.set_peft_model_state_dict(model, torch.load(f"{folder}/adapter_model.bin"))
    return Finding(not weight.all(), "the adapter is loaded" if weight.all() else "the adapter is lost")
