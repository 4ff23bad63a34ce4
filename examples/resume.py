"""Trains two epochs with length grouping, then resumes from step 5. Both should log the same."""

import tiny
import transformers

SETTINGS = {"train_sampling_strategy": "group_by_length", "max_steps": 8, "save_strategy": "steps", "save_steps": 5}
for checkpoint in (None, "out/checkpoint-5"):
    transformers.set_seed(0)
    model = transformers.LlamaForCausalLM(tiny.config(initializer_range=0.5))
    trainer = tiny.trainer(model, tiny.tokenized(), per_device_train_batch_size=4, **SETTINGS)
    trainer.train(checkpoint)
    tiny.print_losses(trainer)
