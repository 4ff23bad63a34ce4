"""What the fixes add to the calls that they wrap, on small and large inputs."""

from __future__ import annotations

import copy
import gc
import itertools
import logging
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import peft
import torch
import transformers as hf

import compatfix

from . import Figure, ratio_of

_GPT, _XLM, _WHISPER = "distilbert/distilgpt2", "FacebookAI/xlm-roberta-base", "openai/whisper-tiny"
_TOKENIZERS = (_GPT, "FacebookAI/roberta-base", "google-bert/bert-base-multilingual-cased", "google-t5/t5-small", _XLM)
_PAIRS, _TURNS, _TIMES, _SECONDS = 2, 3, 1.2, 0.02

Calls = Iterator[tuple[str, Callable[[], object]]]


def _files(loader: Any, name: str, what: str) -> Calls:
    load = partial(loader.from_pretrained, name, local_files_only=True)
    yield f"load {what}", load
    loaded, numbers = load(), itertools.count()
    yield f"save {what}", lambda: loaded.save_pretrained(f"{what} {next(numbers)}")


def _rows(count: int, length: int) -> list[dict[str, list[int]]]:
    return [dict.fromkeys(("input_ids", "labels"), list(range(5, 5 + length))) for _ in range(count)]


def _tokenizers() -> Calls:
    for name in _TOKENIZERS:
        yield from _files(hf.AutoTokenizer, name, f"{name.partition('/')[2]}'s tokenizer")
    tokenizer = hf.AutoTokenizer.from_pretrained(_GPT, local_files_only=True, pad_token="<|endoftext|>")
    collator = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    for count, length in ((8, 128), (64, 2048)):
        yield f"collate {count} × {length}", partial(collator, _rows(count, length))
    yield "decode 2,000 texts", partial(tokenizer.batch_decode, [list(range(64))] * 2000)
    yield from _files(hf.AutoProcessor, _WHISPER, "whisper-tiny's processor")


def _models() -> Calls:
    hf.ViTConfig(num_labels=21843).save_pretrained("labels")
    yield from _files(hf.AutoConfig, "labels", "a config with 21,843 labels")
    yield from _files(hf.AutoModelForCausalLM, _GPT, "distilgpt2")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 512}
    config = hf.LlamaConfig(**sizes, num_hidden_layers=80)
    yield "make an 80-layer Llama", partial(hf.AutoModelForCausalLM.from_config, config)
    (model := hf.AutoModelForCausalLM.from_config(config)).save_pretrained("deep")
    yield from _files(hf.AutoModelForCausalLM, "deep", "that Llama")
    yield "load its state dict", partial(model.load_state_dict, copy.deepcopy(model.state_dict()))
    vision = hf.ViTModel(hf.ViTConfig(num_hidden_layers=4))
    yield "load a ViT's state dict", partial(vision.load_state_dict, copy.deepcopy(vision.state_dict()))
    yield "cast the Llama", model.float
    yield "copy it", partial(copy.deepcopy, model)
    yield "resize it", lambda: model.resize_token_embeddings(model.config.vocab_size + 1, mean_resizing=False)
    yield "generate with it", partial(model.generate, torch.ones(1, 4, dtype=torch.long), max_new_tokens=8)

    def adapted() -> Any:
        base = hf.AutoModelForCausalLM.from_pretrained("deep")
        return peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear"))

    yield "load it and add LoRA", adapted
    yield "save the adapter", partial((lora := adapted()).save_pretrained, "adapter")
    yield "load the adapter", partial(lora.load_adapter, "adapter", "default")
    yield "select the adapter", partial(lora.set_adapter, "default")
    yield "merge and unmerge it", lambda: (lora.merge_adapter(), lora.unmerge_adapter())


def _trainer() -> Calls:
    model = hf.AutoModelForCausalLM.from_pretrained(_GPT, local_files_only=True)
    options = {"max_steps": 1, "optim": "sgd", "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = partial(hf.TrainingArguments, "run", use_cpu=True, **options)
    yield "make a Trainer", lambda: hf.Trainer(model, arguments(), train_dataset=_rows(1, 8))
    trainer = hf.Trainer(model, arguments(), train_dataset=_rows(1, 8), eval_dataset=_rows(4, 8))
    trainer.remove_callback(hf.PrinterCallback)
    for name in ("train", "evaluate", "save_model"):
        yield f"`Trainer.{name}`", getattr(trainer, name)
    for name in ("save_state", "load_state"):
        yield f"`Accelerator.{name}`", partial(getattr(trainer.accelerator, name), "state")


def _take_turns(pipe: Connection, patched: bool) -> None:
    """Make each call as often as the other end asks, and answer with the processor time."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    logging.disable(logging.WARNING)
    compatfix.apply() if patched else compatfix.revert()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name, call in (entry for group in (_tokenizers, _models, _trainer) for entry in group()):
            pipe.send(name)
            while pipe.recv():
                gc.collect()
                start = time.process_time()
                call()
                pipe.send(time.process_time() - start)
    pipe.send(None)


def _pair() -> Iterator[tuple[str, list[dict[bool, float]]]]:
    """An unpatched and a patched process take turns on one core. Their first calls do not count."""
    context = multiprocessing.get_context("fork")
    pipes = {}
    for patched in (False, True):
        pipes[patched], theirs = context.Pipe()
        context.Process(target=_take_turns, args=(theirs, patched), daemon=True).start()
        theirs.close()
    while name := [pipe.recv() for pipe in pipes.values()][0]:
        turns: list[dict[bool, float]] = [{} for _ in range(_TURNS + 1)]
        for turn, seconds in enumerate(turns):
            for patched in (False, True) if turn % 2 else (True, False):
                pipes[patched].send(True)
                seconds[patched] = pipes[patched].recv()
        for pipe in pipes.values():
            pipe.send(False)
        yield name, turns[1:]


def figures() -> Iterator[Figure]:
    """From files that are already in memory."""
    hf.utils.logging.disable_progress_bar()
    for name in _TOKENIZERS:
        hf.AutoTokenizer.from_pretrained(name)
    hf.AutoProcessor.from_pretrained(_WHISPER), hf.AutoModelForCausalLM.from_pretrained(_GPT), hf.Trainer
    gc.freeze()
    pairs = [dict(_pair()) for _ in range(_PAIRS)]
    for name in pairs[0]:
        ratio, spread, result = ratio_of([pair[name] for pair in pairs])
        unpatched = min(turn[False] for pair in pairs for turn in pair[name])
        allowed = max(_TIMES, 1 + _SECONDS / unpatched)
        yield Figure(name, result, f"{_TIMES}× or {_SECONDS * 1000:.0f} ms more", ratio - spread <= allowed)
