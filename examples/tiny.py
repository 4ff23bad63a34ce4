"""What the examples share: a few reviews, a tiny Llama that trains in a second, and quiet training arguments."""

from __future__ import annotations

from typing import Any

import transformers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
transformers.set_seed(0)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPINIONS = ["a joy from start to end", "dull", "warm, funny and wise", "far too long for its story"]
TEXTS = [f"The {work} is {opinion}." for work in ("film", "book", "play", "show") for opinion in OPINIONS]
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")


def config(**settings: Any) -> transformers.LlamaConfig:
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    return transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes, **ids, **settings)


def tokenized() -> list[dict[str, list[int]]]:
    texts = [text + tokenizer.eos_token for text in TEXTS]
    return [{"input_ids": ids, "labels": ids} for ids in tokenizer(texts)["input_ids"]]


def trainer(model: Any, data: Any, collator: Any = None, cls: Any = transformers.Trainer, **settings: Any) -> Any:
    quiet = {"logging_steps": 1, "report_to": [], "disable_tqdm": True, "use_cpu": True, "save_strategy": "no"}
    arguments = transformers.TrainingArguments("out", **{"per_device_train_batch_size": 2, **quiet, **settings})
    collator = collator or transformers.DataCollatorForSeq2Seq(tokenizer)
    made = cls(model=model, args=arguments, train_dataset=data, data_collator=collator)
    made.remove_callback(transformers.PrinterCallback)
    return made


def print_losses(trained: Any) -> None:
    print("losses:", *(f"{entry['loss']:.2f}" for entry in trained.state.log_history if "loss" in entry))
