"""A Trainer whose loss divides by hand, so that nothing shows how it is scaled for gradient accumulation."""

from typing import Any

import tiny
import transformers


class SquaredErrorTrainer(transformers.Trainer):
    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **kwargs: Any) -> Any:
        errors = model(inputs["input_ids"], inputs["attention_mask"]).logits.squeeze(-1) - inputs["labels"]
        return errors.square().sum() / len(errors)


data = [{"input_ids": one["input_ids"], "labels": number % 2 * 1.0} for number, one in enumerate(tiny.tokenized())]
model = transformers.LlamaForSequenceClassification(tiny.config(num_labels=1))
collator = transformers.DataCollatorWithPadding(tiny.tokenizer)
tiny.trainer(model, data, collator, SquaredErrorTrainer, gradient_accumulation_steps=4, max_steps=3).train()
