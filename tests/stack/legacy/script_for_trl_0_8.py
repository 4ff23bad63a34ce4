"""Training as it was written for TRL 0.8.6. Run as a program there, it writes the file beside it."""

import copy
import json
import random
from pathlib import Path

import datasets
import peft
import torch
import transformers
import trl

from compatfix.probes.kit import models, preferences, training


def words(start, count):
    return "".join(f" t{4 + (start + 3 * step) % 40}" for step in range(count))


def model():
    """Releases draw weights differently, so they are set here."""
    made, generator = models.llama(), torch.Generator().manual_seed(0)
    for _, weight in sorted(made.named_parameters()):
        weight.data = torch.randn(weight.shape, generator=generator) * 0.3
    return made


def tokenizer():
    made = preferences.tokenizer()
    made.pad_token = made.eos_token
    return made


def losses(cls, rows, *parts, config=transformers.TrainingArguments, settings=None, **options):
    """Each step takes all the rows, so that their order does not matter."""
    plain = {"max_steps": 3, "per_device_train_batch_size": 16, "learning_rate": 0.01, "remove_unused_columns": True}
    arguments = training.arguments(cls=config, **{**plain, **(settings or {})})
    rows = datasets.Dataset.from_list(rows) if isinstance(rows, list) else rows
    trainer = cls(*(parts or [model()]), args=arguments, train_dataset=rows, tokenizer=tokenizer(), **options)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


TEXTS = [{"story": words(row, 3 + 2 * row), "answer": words(row + 7, 2)} for row in range(5)]
PAIRS = [{"prompt": words(n, 1 + 3 * n), "chosen": words(9, 2 + 2 * n), "rejected": words(n + 20, 3)} for n in range(4)]


def sft_field():
    return losses(trl.SFTTrainer, TEXTS, dataset_text_field="story", max_seq_length=8)


def sft_packed():
    return losses(trl.SFTTrainer, TEXTS, dataset_text_field="story", max_seq_length=6, packing=True)


def sft_answers_only():
    def formatted(batch):
        return [f"{story} t47 {answer}" for story, answer in zip(batch["story"], batch["answer"])]

    collator = trl.DataCollatorForCompletionOnlyLM("t47", tokenizer=tokenizer())
    return losses(trl.SFTTrainer, TEXTS, formatting_func=formatted, data_collator=collator)


def sft_constant_length():
    rows = trl.trainer.ConstantLengthDataset(tokenizer(), TEXTS, "story", seq_length=5, shuffle=False)
    return losses(trl.SFTTrainer, rows, packing=True, settings={"per_device_train_batch_size": 2})


def dpo():
    return losses(trl.DPOTrainer, PAIRS, model(), None, beta=0.4, max_length=10, max_prompt_length=4)


def dpo_smoothed():
    return losses(trl.DPOTrainer, PAIRS, model(), None, beta=0.4, label_smoothing=0.2)


def dpo_on_a_trained_adapter():
    adapted = peft.get_peft_model(model(), peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"]))
    for weight in (weight for weight in adapted.parameters() if weight.requires_grad):
        weight.data = torch.linspace(-0.4, 0.5, weight.numel()).view(weight.shape)
    return losses(trl.DPOTrainer, PAIRS, adapted, loss_type="hinge")


def orpo():
    settings = {"max_length": 10, "max_prompt_length": 4, "remove_unused_columns": False, "evaluation_strategy": "no"}
    # Of one length, since 0.8.6 also learned the padding.
    rows = [{"prompt": words(n, 7), "chosen": words(n + 9, 8), "rejected": words(n + 20, 3 + n)} for n in range(4)]
    return losses(trl.ORPOTrainer, rows, config=trl.ORPOConfig, settings=settings)


def reward():
    scorer = models.llama("ForSequenceClassification", num_labels=1, pad_token_id=2)
    scorer.model = model().model
    scorer.score.weight.data = torch.linspace(-1, 1, 16)[None]
    encoded = [{name: tokenizer()(row[name]) for name in ("chosen", "rejected")} for row in PAIRS]
    rows = [{f"{key}_{name}": value for name in row for key, value in row[name].items()} for row in encoded]
    return losses(trl.RewardTrainer, rows, scorer, settings={"remove_unused_columns": False}, max_length=4)


def masks():
    random.seed(0)
    rows = [[random.choice([4, 5, 8, 9]) for _ in range(9)] for _ in range(12)]
    kinds = [trl.DataCollatorForCompletionOnlyLM(*one, tokenizer=tokenizer()) for one in ([[9, 4]], ["t9", "t8"])]
    return [label for collator in kinds for label in collator(copy.deepcopy(rows))["labels"].flatten().tolist()]


def chat_format():
    made, chatting = trl.setup_chat_format(model(), tokenizer(), resize_to_multiple_of=16)
    text = chatting.apply_chat_template([{"role": "user", "content": "t5"}], tokenize=False, add_generation_prompt=True)
    ids = [made.config.bos_token_id, made.generation_config.eos_token_id, chatting.pad_token_id]
    return [*text.encode(), *ids, made.lm_head.weight.shape[0]]


TRAINING = (sft_field, sft_packed, sft_answers_only, sft_constant_length, orpo, reward)
PREFERRING = (dpo, dpo_smoothed, dpo_on_a_trained_adapter)
CASES = {case.__name__: case for case in (*TRAINING, *PREFERRING, masks, chat_format)}

if __name__ == "__main__":
    import compatfix

    compatfix.apply(only=["sft-end-of-text", "eos-as-padding"])
    Path(__file__).with_suffix(".json").write_text(json.dumps({name: case() for name, case in CASES.items()}) + "\n")
