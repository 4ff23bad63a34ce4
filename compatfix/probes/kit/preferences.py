"""A real TRL trainer on a tiny model. Needs trl and datasets."""

from __future__ import annotations

import copy
import importlib
import inspect
from typing import Any

import datasets
import tokenizers
import transformers
import trl

from compatfix.probes.kit import data, models, training


def tokenizer() -> Any:
    """One token a word, for the words t4, t5 and so on."""
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    spelled = [*special.values(), *(f"t{number}" for number in range(len(special), data.WORDS))]
    words = {word: number for number, word in enumerate(spelled)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="t3"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    names = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, model_input_names=names, **special)


def _text(ids: Any) -> str:
    return "".join(f" t{int(one)}" for one in ids)


def trainer_for(method: str, model: Any = None, **options: Any) -> Any:
    """TRL's trainer for "SFT", "DPO", "CPO" and so on, with eight rows of data."""
    rows = [row["input_ids"] for row in data.tokens(8)]
    if method == "SFT":
        table = [{"text": _text(ids[: 3 + number])} for number, ids in enumerate(rows)]
    else:
        table = [{"prompt": _text(ids[:2]), "chosen": _text(ids[2:6]), "rejected": _text(ids[6:])} for ids in rows]
    home = trl if hasattr(trl, f"{method}Trainer") else importlib.import_module(f"trl.experimental.{method.lower()}")
    cls, config = getattr(home, f"{method}Trainer"), getattr(home, f"{method}Config")
    wishes = {"bf16": False, "gradient_checkpointing": False, "dataset_text_field": "text", "max_prompt_length": 8}
    wishes.update(max_length=24, max_seq_length=24, remove_unused_columns=method == "SFT")
    known = {name: value for name, value in wishes.items() if name in config.__dataclass_fields__}
    model = model or models.llama()
    takes = inspect.signature(cls.__init__).parameters
    parts = {"processing_class" if "processing_class" in takes else "tokenizer": tokenizer()}
    if "ref_model" in takes:
        parts["ref_model"] = copy.deepcopy(model)
    arguments = training.arguments(cls=config, **known, **options)
    return cls(model=model, args=arguments, train_dataset=datasets.Dataset.from_list(table), **parts)


def without_reference(model: Any, **options: Any) -> Any:
    """A DPOTrainer that is given no reference model."""
    rows = [row["input_ids"] for row in data.tokens(2)]
    table = [{"prompt": _text(ids[:2]), "chosen": _text(ids[2:6]), "rejected": _text(ids[6:])} for ids in rows]
    wishes = {"bf16": False, "gradient_checkpointing": False, "max_length": 24, "max_prompt_length": 8}
    known = {name: value for name, value in wishes.items() if name in trl.DPOConfig.__dataclass_fields__}
    takes = inspect.signature(trl.DPOTrainer.__init__).parameters
    parts = {"processing_class" if "processing_class" in takes else "tokenizer": tokenizer()}
    arguments = training.arguments(cls=trl.DPOConfig, **known, **options)
    return trl.DPOTrainer(model=model, args=arguments, train_dataset=datasets.Dataset.from_list(table), **parts)


def rollouts(model: Any, **options: Any) -> tuple[list[list[str]], float]:
    """One step of GRPO: the words of its completions, and the norm of its gradient."""
    completed: list[list[str]] = []

    def reward(completions: list[str], **_: object) -> list[float]:
        completed.extend(text.split() for text in completions)
        return [float(len(text) % 3 + text.count("1")) for text in completions]

    known = {"bf16": False, "gradient_checkpointing": False}
    sizes = {"max_steps": 1, "per_device_train_batch_size": 8, "num_generations": 8, "max_completion_length": 8}
    arguments = training.arguments(cls=trl.GRPOConfig, beta=0.0, **known, **sizes, **options)
    prompts = datasets.Dataset.from_dict({"prompt": ["t4 t5"] * 16})
    trainer = trl.GRPOTrainer(model, reward, arguments, prompts, processing_class=tokenizer())
    trainer.args.max_grad_norm = 1e9  # so that the norm is logged
    trainer.train()
    return completed, trainer.state.log_history[0]["grad_norm"]
