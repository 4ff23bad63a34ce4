"""Embed a sentence, as written for transformers 4. It names no dtype, and the checkpoint is in bfloat16."""

from transformers import AutoModel, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModel.from_pretrained(NAME)
states = model(**tokenizer("A cat sat on the mat.", return_tensors="pt")).last_hidden_state
print(states.mean(1)[0, :3].tolist())
