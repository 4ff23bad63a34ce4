"""Give SFTTrainer a conversation as prompt and completion, and look for the assistant's header among the labels."""

from __future__ import annotations

import datasets
import trl

from compatfix.probes import Finding
from compatfix.probes.kit import models, preferences, training

_TEMPLATE = (
    "{% for turn in messages %}{{ ' t9 ' if turn.role == 'assistant' else '' }}{{ turn.content }}{% endfor %}"
    "{{ ' t9 ' if add_generation_prompt else '' }}"
)


def probe() -> Finding:
    if "completion_only_loss" not in getattr(getattr(trl, "SFTConfig", None), "__dataclass_fields__", ()):
        return Finding(False, "this release masks no prompt")
    tokenizer = preferences.tokenizer()
    tokenizer.chat_template = _TEMPLATE
    row = {"prompt": [{"role": "user", "content": "t4"}], "completion": [{"role": "assistant", "content": "t5"}]}
    arguments = training.arguments(cls=trl.SFTConfig, completion_only_loss=True, bf16=False)
    rows = datasets.Dataset.from_list([row])
    trainer = trl.SFTTrainer(models.llama(), arguments, train_dataset=rows, processing_class=tokenizer)
    labels = next(iter(trainer.get_train_dataloader()))["labels"].flatten().tolist()
    return Finding(9 in labels, f"the header is token 9, and the labels are {labels}")
