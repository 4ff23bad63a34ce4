"""Trains a float32 Llama with gradient accumulation, unpatched and with compatfix, and compares the checkpoints."""

import json
from pathlib import Path

import tiny
import transformers

import compatfix


def train(name: str) -> dict[str, bytes]:
    transformers.set_seed(0)
    model = transformers.LlamaForCausalLM(tiny.config())
    tiny.trainer(model, tiny.tokenized(), gradient_accumulation_steps=2, max_steps=4, save_strategy="epoch").train()
    return {file.name: file.read_bytes() for file in Path("out/checkpoint-4").rename(name).iterdir()}


before = train("out/unpatched")
compatfix.apply()
after = train("out/patched")
print("identical:", *sorted(name for name in before if before[name] == after[name]))
print("new files:", *sorted(after.keys() - before.keys()))
for name in sorted(name for name in before if before[name] != after[name]):
    old, new = (json.loads(files[name]) if name.endswith(".json") else {} for files in (before, after))
    print(f"{name} differs in:", *sorted(key for key in {*old, *new} if old.get(key, ...) != new.get(key, ...)))
