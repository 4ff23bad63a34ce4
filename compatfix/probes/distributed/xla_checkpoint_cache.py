"""One step under XLA's FSDP with gradient checkpointing, against plain PyTorch."""

from __future__ import annotations

import copy
from typing import Any

import transformers
from accelerate import DistributedType, PartialState

from compatfix.probes import Finding, crash
from compatfix.probes.kit import data, models, training


def probe() -> Finding:
    if PartialState().distributed_type == DistributedType.NO:  # xla-state, which has a probe of its own
        PartialState().distributed_type = DistributedType.XLA
    config = transformers.LlamaConfig(**{**models.TEXT, "num_hidden_layers": 2}, attn_implementation="eager")
    model = models.build("LlamaForCausalLM", config)
    twin = copy.deepcopy(model)
    row = data.tokens(1)[0]
    rows = [{**row, "attention_mask": (row["input_ids"] > 0).long()}] * 4
    sharding = {"xla": True, "xla_fsdp_grad_ckpt": True, "transformer_layer_cls_to_wrap": ["LlamaDecoderLayer"]}
    options: Any = {
        "fsdp": "full_shard",
        "fsdp_config": sharding,
        "use_cpu": False,
        "optim": "sgd",
        "learning_rate": 1.0,
    }
    trainer = training.trainer_for(model, rows, max_steps=1, **options)
    if error := crash(trainer.train, "Check failed", "must match the size", "Attention mask should be of size"):
        return Finding(True, error.partition(": ")[0] + " in the recomputed attention")
    twin(**data.collate(rows[:2])).loss.backward()
    errors = []
    for projection in ("k_proj", "v_proj"):
        before, after = (
            [w for name, w in one.named_parameters() if projection in name] for one in (twin, trainer.model)
        )
        for old, shard in zip(before, after):
            step = (old.flatten() - shard.cpu()[: old.numel()]).detach()
            errors.append(float((step - old.grad.flatten()).norm() / old.grad.norm()))
    return Finding(max(errors) > 0.02, f"the gradients of k_proj and v_proj are up to {max(errors):.0%} off")
