"""Saved models and tokenizers, and a user's own model to load."""

from __future__ import annotations

import json
import os
import tempfile
from typing import Any

import tokenizers
import torch
import transformers
from safetensors.torch import save_file


def saved(model: Any) -> str:
    """The folder that `save_pretrained` writes."""
    folder = tempfile.mkdtemp()
    model.save_pretrained(folder)
    return folder


def written(tensors: dict[str, Any], config: dict[str, Any]) -> str:
    """A folder with exactly these tensors and this config."""
    folder = tempfile.mkdtemp()
    copies = {name: tensor.clone() for name, tensor in tensors.items()}
    save_file(copies, os.path.join(folder, "model.safetensors"), metadata={"format": "pt"})
    with open(os.path.join(folder, "config.json"), "w") as file:
        json.dump(config, file)
    return folder


def byte_level_tokenizer() -> tuple[Any, str]:
    """A byte-level BPE that knows a few words, and a folder with its tokenizer.json."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    options = {"initial_alphabet": tokenizers.pre_tokenizers.ByteLevel.alphabet(), "show_progress": False}
    learner = tokenizers.trainers.BpeTrainer(special_tokens=["<unk>", "<s>", "</s>"], **options)
    core.train_from_iterator(["hello world 1234567"], learner)
    folder = tempfile.mkdtemp()
    core.save(os.path.join(folder, "tokenizer.json"))
    return core, folder


class Gated(torch.nn.Linear):
    """A layer with a buffer that is not saved."""

    def __init__(self) -> None:
        super().__init__(4, 4)
        self.register_buffer("gate", torch.tensor([2.0, 3.0, 5.0, 7.0]), persistent=False)


class OwnModel(transformers.PreTrainedModel):
    """A model as it was written for transformers 4."""

    config_class = transformers.LlamaConfig

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.plain, self.gated = torch.nn.Linear(4, 4), Gated()
        self.post_init()

    def _init_weights(self, module: Any) -> None:
        if isinstance(module, torch.nn.Linear):
            module.weight.data.normal_(0.0, 0.02)
            module.bias.data.zero_()


def changed(one: Any, other: Any) -> list[str]:
    """The names of the saved tensors in which two models differ."""
    theirs = other.state_dict()
    return [name for name, tensor in one.state_dict().items() if not torch.equal(tensor, theirs[name])]
