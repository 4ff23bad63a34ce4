"""A script with a mistake: its texts do not end with the eos token."""

import tiny
import transformers

texts = [" ".join(tiny.TEXTS[start : start + 1 + start % 3]) for start in range(8)]
data = [{"input_ids": ids, "labels": ids} for ids in tiny.tokenizer(texts)["input_ids"]]
tiny.trainer(transformers.LlamaForCausalLM(tiny.config()), data, max_steps=4).train()
