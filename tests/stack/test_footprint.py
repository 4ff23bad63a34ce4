"""In a new process that applies the fixes first: what is imported when, and that a late patch is still in time."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.on(transformers=("5.0.0",))
START = """
import sys, compatfix
compatfix.apply(strict=True)
import torch, transformers
config = transformers.LlamaConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, vocab_size=9)
"""


def run(script, folder):
    done = subprocess.run([sys.executable, "-c", START + script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_generating_imports_no_training_code_and_the_first_save_is_patched(tmp_path):
    script = """
model = transformers.LlamaForCausalLM(config)
model.generate(torch.ones(1, 2, dtype=int), max_new_tokens=2)
print([name for name in sys.modules if name.startswith(("compatfix.fixes.steps", "compatfix.fixes.checkpoints"))])
print(compatfix.status()["watch"].detail, len(repr(compatfix.status())) < 400)
model.save_pretrained("saved")
print("rope_theta" in __import__("json").load(open("saved/config.json")), compatfix.status()["older-spellings"].acted)
"""
    assert run(script, tmp_path) == "[]\nit has seen no loop of Trainer or Accelerate True\nTrue True\n"


def test_the_first_accelerator_and_the_first_class_from_outside_are_patched(tmp_path):
    script = """
class Old(transformers.PreTrainedModel):
    _tied_weights_keys = ["head.weight"]
    def __init__(self, config):
        super().__init__(config)
        self.table, self.head = torch.nn.Embedding(9, 8), torch.nn.Linear(8, 9)
        self.head.weight = self.table.weight
        self.post_init()
(model := Old(config)).save_pretrained("old")
from accelerate import Accelerator
Accelerator().prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
print(compatfix.status()["old-model-classes"].acted, repr(compatfix.status()["watch"].detail))
"""
    assert run(script, tmp_path) == "True ''\n"
