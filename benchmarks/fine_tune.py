"""python -m benchmarks.fine_tune TEXTS unpatched|patched: prints the processor time of each phase of one fine-tune."""

from __future__ import annotations

import gc
import itertools
import json
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_NAME, _BATCH = "distilbert/distilgpt2", 2
_FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt")
_WORDS = "the of a river town people walked slowly , . and never 1887 returned because winter was unusually long"

seconds: dict[str, float] = {}


@contextmanager
def _phase(name: str) -> Iterator[None]:
    gc.collect()
    start = time.process_time()
    yield
    seconds[name] = time.process_time() - start
    gc.freeze()  # or a full collection of what an earlier phase left would fall on a later one by chance


def _trainer(model: Any, examples: Any, collator: Any, folder: str, **options: Any) -> Any:
    from compatfix.probes.kit import training

    options = {"per_device_train_batch_size": _BATCH, "per_device_eval_batch_size": _BATCH, "optim": "sgd", **options}
    return training.trainer_for(model, examples, parts={"data_collator": collator}, output_dir=folder, **options)


def _prepare(model: Any, tokenizer: Any, texts: Any, folder: str) -> None:
    import trl

    from compatfix.probes.kit import training

    if not hasattr(trl, "SFTConfig"):
        arguments = training.arguments(output_dir=folder, remove_unused_columns=True)
        given = {"tokenizer": tokenizer, "dataset_text_field": "text", "max_seq_length": 1024}
    else:
        plain = {"bf16": False, "gradient_checkpointing": False, "remove_unused_columns": True}
        arguments = training.arguments(cls=trl.SFTConfig, output_dir=folder, **plain)
        given = {"processing_class": tokenizer}
    with _phase("prepare"):
        trl.SFTTrainer(model=model, args=arguments, train_dataset=texts, **given)


def _batches(model: Any, examples: Any, collator: Any, folder: str) -> None:
    from compatfix.probes.kit import scoring

    with_lengths = examples.add_column("length", list(map(len, examples[:]["input_ids"])))
    for name, dataset in (("first batch", examples), ("first batch, length column", with_lengths)):
        trainer = _trainer(model, dataset, collator, folder, **scoring.by_length())
        with _phase(name):
            next(iter(trainer.get_train_dataloader()))
    loader = _trainer(model, examples, collator, folder, per_device_train_batch_size=8).get_train_dataloader()
    with _phase("collate"):
        for _ in itertools.islice(loader, len(loader) // 4):
            pass


def _train(model: Any, examples: Any, collator: Any, folder: str) -> None:
    import transformers

    steps = len(examples) // 2000
    examples = examples.map(lambda batch: {name: [one[:16] for one in batch[name]] for name in batch}, batched=True)
    trainer = _trainer(model, examples, collator, folder, max_steps=steps)
    with _phase("step"):
        trainer.train()
    with _phase("evaluate"):
        trainer.evaluate(examples.select(range(steps * _BATCH)))
    with _phase("save"):
        trainer._save_checkpoint(trainer.model, None)
    # As if the run had stopped in the middle of its epoch.
    checkpoint, middle = Path(folder, f"checkpoint-{steps}"), len(examples) // _BATCH // 2
    state = transformers.TrainerState.load_from_json(checkpoint / "trainer_state.json")
    state.global_step, state.epoch, state.max_steps = middle, 0.5, middle + 1
    state.save_to_json(checkpoint / "trainer_state.json")
    (checkpoint / "rng_state.pth").unlink()  # some releases cannot read theirs with a recent torch
    (checkpoint / "compatfix.json").unlink(missing_ok=True)
    trainer = _trainer(model, examples, collator, folder, max_steps=middle + 1)
    with _phase("resume"):
        trainer.train(resume_from_checkpoint=str(checkpoint))


def run(count: int, patched: bool, folder: str) -> dict[str, str]:
    """Fill `seconds`, and return the versions. All work but importing, loading and saving grows with `count`."""
    with _phase("import"):
        if patched:
            import compatfix

            compatfix.apply()
        import datasets
        import torch
        import torch._dynamo  # some releases import it only when the first Trainer is made
        import transformers
        import trl
        from huggingface_hub import hf_hub_download
        from transformers import AutoTokenizer, GPT2LMHeadModel
        from trl import SFTTrainer  # noqa: F401

    datasets.disable_progress_bars()
    for name in _FILES:
        hf_hub_download(_NAME, name)
    chance = random.Random(0)
    made_up = [" ".join(chance.choices(_WORDS.split(), k=chance.randint(10, 70))) for _ in range(count)]
    texts = datasets.Dataset.from_dict({"text": made_up})
    with _phase("load"):
        tokenizer = AutoTokenizer.from_pretrained(_NAME, local_files_only=True)
        model = GPT2LMHeadModel.from_pretrained(_NAME, local_files_only=True)
        tokenizer.pad_token = tokenizer.eos_token
        for weight in model.parameters():
            weight.detach().sum()  # a release that maps the file reads it only now
    with _phase("tokenize"):
        examples = texts.map(lambda batch: tokenizer(batch["text"]), batched=True, remove_columns="text")
    with _phase("len(tokenizer)"):
        for _ in range(count // 200):
            len(tokenizer)
    _prepare(model, tokenizer, texts, folder)
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    _batches(model, examples, collator, folder)
    _train(model, examples, collator, folder)
    sequences = examples[:]["input_ids"]
    length = {"min_new_tokens": count // 500, "max_new_tokens": count // 500, "pad_token_id": tokenizer.pad_token_id}
    with _phase("generate"):
        model.eval().generate(torch.tensor([sequences[0]]), use_cache=True, do_sample=False, **length)
    with _phase("decode"):
        tokenizer.batch_decode(sequences, skip_special_tokens=True)
    return {package.__name__: package.__version__ for package in (transformers, trl, datasets)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        versions = run(int(sys.argv[1]), sys.argv[2] == "patched", temporary)
    print(json.dumps({"versions": versions, "seconds": seconds}))
