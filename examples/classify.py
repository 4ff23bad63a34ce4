"""Trains a classifier with four accumulation steps, and saves it in out/. Two classes start at a loss of 0.69."""

import tiny
import transformers

data = [{"input_ids": one["input_ids"], "labels": number % 2} for number, one in enumerate(tiny.tokenized())]
model = transformers.LlamaForSequenceClassification(tiny.config())
collator = transformers.DataCollatorWithPadding(tiny.tokenizer)
trainer = tiny.trainer(model, data, collator, gradient_accumulation_steps=4, max_steps=3, save_strategy="epoch")
trainer.train()
trainer.save_model()
tiny.print_losses(trainer)
