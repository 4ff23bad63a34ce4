"""Saves a Llama that has Llama 3's rope_theta, and its tokenizer, in out/."""

import tiny
import transformers

transformers.LlamaForCausalLM(tiny.config(rope_theta=500_000.0)).save_pretrained("out")
tiny.tokenizer.save_pretrained("out")
