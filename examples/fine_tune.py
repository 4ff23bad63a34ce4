"""Fine-tunes SmolLM2-135M, which is stored in bfloat16, without naming a dtype. Downloads 270 MB."""

import tiny
import transformers

model = transformers.AutoModelForCausalLM.from_pretrained(tiny.MODEL)
trainer = tiny.trainer(model, tiny.tokenized(), learning_rate=1e-5, lr_scheduler_type="constant", max_steps=8)
trainer.train()
tiny.print_losses(trainer)
