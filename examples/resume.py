"""Trains six steps with length grouping, then resumes from the third step's checkpoint. Both should log the same."""

import tiny
import transformers

SETTINGS = {"train_sampling_strategy": "group_by_length", "max_steps": 6, "save_strategy": "steps", "save_steps": 3}
for checkpoint in (None, "out/checkpoint-3"):
    transformers.set_seed(0)
    model = transformers.LlamaForCausalLM(tiny.config(initializer_range=0.5))
    trainer = tiny.trainer(model, tiny.tokenized(), **SETTINGS)
    trainer.train(checkpoint)
    tiny.print_losses(trainer)
