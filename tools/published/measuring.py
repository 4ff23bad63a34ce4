"""One side of a comparison, run with that side's Python: measuring.py write|read SOURCES MODELS RESULTS NAME...

`write` makes each tiny model and saves it under MODELS; `read` applies compatfix. Both load it and run every check.
"""

from __future__ import annotations

import copy
import importlib
import inspect
import json
import os
import re
import shutil
import sys
import tempfile
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import sentencepiece
import torch
import transformers

from .families import BY_NAME, Family

Batch = dict[str, torch.Tensor]
_PROMPTS = torch.tensor([[0, 0, 5, 9, 13, 17], [7, 11, 19, 23, 29, 31]])
_TEXTS = ["Hello, world! It's 2024.", "你好  two spaces\nand a line"]
_DROPOUT = re.compile("dropout$|pdrop$|dropout_prob$")


class Subject:
    """A family's code, and the folder of its tiny model."""

    def __init__(self, family: Family, source: Path, saved: Path) -> None:
        self.family, self.source, self.saved = family, source, saved
        sys.modules["published"] = package = ModuleType("published")  # its own __init__.py may import the whole project
        package.__path__ = [str(source)]
        sys.path.insert(0, str(source))

    def named(self, path: str) -> Any:
        """A class of the family's code."""
        module, _, name = path.rpartition(".")
        return getattr(importlib.import_module(f"published.{module}"), name)

    def write(self) -> None:
        """Weights this large make the generated ids depend on every position."""
        cls = self.named(self.family.model)
        config_class = self.named(self.family.config) if self.family.config else cls.config_class
        config = config_class(**copy.deepcopy(self.family.settings))
        for part in (config, *(one for one in vars(config).values() if isinstance(one, transformers.PretrainedConfig))):
            vars(part).update(dict.fromkeys(filter(_DROPOUT.search, vars(part)), 0.0))
        model = cls(config).float()
        for name, weight in model.named_parameters():
            weight.data = torch.randn_like(weight) * 0.2 + bool(re.search(r"(?i)(norm|ln)\w*\.weight", name))
        try:
            model.save_pretrained(self.saved)
        except RuntimeError:  # it shares tensors without declaring them, and so was published as a pickle
            model.save_pretrained(self.saved, safe_serialization=False)
        saved = json.loads((self.saved / "config.json").read_text())
        for name, part in self.family.settings.items():  # saving loses the model_type of a part without a class
            if isinstance(part, dict) and "model_type" in part:
                saved[name]["model_type"] = part["model_type"]
        (self.saved / "config.json").write_text(json.dumps(saved))
        if self.family.tokenizer:
            self._write_tokenizer()

    def _write_tokenizer(self) -> None:
        """The published settings, with a small SentencePiece model in place of the large one."""
        folder = self.saved / "tokenizer"
        folder.mkdir(exist_ok=True)
        for path in (*self.source.glob("tokenizer_config.json"), *self.source.glob("*.tiktoken")):
            shutil.copy(path, folder)
        config = json.loads((self.saved / "config.json").read_text())  # a published folder holds both
        (folder / "config.json").write_text(json.dumps({**config, "auto_map": {"AutoModel": self.family.model}}))
        if any(folder.glob("*.tiktoken")):
            return
        with open(folder / "tokenizer.model", "wb") as file:
            options = {"vocab_size": 300, "model_type": "bpe", "byte_fallback": True}
            sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(_TEXTS), model_writer=file, **options)

    def load(self, folder: Path | str | None = None) -> Any:
        """The saved model."""
        folder, options = str(folder or self.saved), {}
        for path in self.source.glob("*.npz"):  # data that the code expects beside the weights
            shutil.copy(path, folder)
        if self.family.config:
            options["config"] = self.named(self.family.config).from_pretrained(folder)
        return self.named(self.family.model).from_pretrained(folder, **options).eval()

    def inputs(self, model: Any, ids: torch.Tensor) -> Batch:
        """What the model takes of a batch."""
        noise = torch.Generator().manual_seed(0)
        features = (self.family.features or {}).items()
        batch = {name: torch.randn(len(ids), *shape, generator=noise) for name, shape in features}
        batch |= {"input_ids": ids, "attention_mask": ids.ne(0).long()}
        return _taken(model, batch)


def _taken(model: Any, batch: Batch) -> Batch:
    return {name: value for name, value in batch.items() if name in inspect.signature(model.forward).parameters}


def _first(outputs: Any) -> torch.Tensor:
    return outputs["logits"] if "logits" in outputs else outputs[0]


def _scores(subject: Subject, model: Any) -> list[float]:
    inputs = subject.inputs(model, _PROMPTS[1:]) | _taken(model, {"decoder_input_ids": _PROMPTS[1:]})
    return _first(model.eval()(**inputs)).flatten().tolist()


def _logits(subject: Subject) -> list[float]:
    return _scores(subject, subject.load())


def _generated(subject: Subject, rows: slice = slice(None), embed: bool = False, **options: Any) -> list[list[int]]:
    model = subject.load()
    inputs = subject.inputs(model, _PROMPTS[rows])
    if subject.family.features and "input_ids" in inputs and model.config.is_encoder_decoder:
        del inputs["attention_mask"]  # it would not cover the image
    if embed:
        inputs["inputs_embeds"] = model.get_input_embeddings()(inputs.pop("input_ids"))
    torch.manual_seed(0)
    return model.generate(**inputs, **{"min_new_tokens": 8, "max_new_tokens": 8, "use_cache": True, **options})[
        :, -8:
    ].tolist()


class _Trainer(transformers.Trainer):
    def compute_loss(self, model: Any, inputs: Batch, **_: Any) -> torch.Tensor:
        outputs = model(**inputs)
        return _first(outputs).square().mean() if outputs.get("loss") is None else outputs["loss"]


def _trained(subject: Subject, **options: Any) -> list[float]:
    """Each step takes all the examples, so their order does not matter."""
    model, ids = subject.load(), torch.randint(3, 60, (4, 6), generator=torch.Generator().manual_seed(0))
    batch = subject.inputs(model, ids) | _taken(model, {"labels": ids})
    with tempfile.TemporaryDirectory() as folder:
        options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 2, "optim": "sgd"}
        options |= {"learning_rate": 0.1, "max_grad_norm": 0.0, "logging_steps": 1, "remove_unused_columns": False}
        arguments = transformers.TrainingArguments(folder, use_cpu=True, save_strategy="no", report_to=[], **options)
        examples = [dict(zip(batch, values)) for values in zip(*batch.values())]
        trainer = _Trainer(model, arguments, transformers.default_data_collator, examples)
        trainer.model_accepts_loss_kwargs = False  # each loss is one micro-batch's mean
        trainer.train()
    return [*(entry["loss"] for entry in trainer.state.log_history if "loss" in entry), *_scores(subject, model)]


def _reloaded(subject: Subject) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        subject.load().save_pretrained(folder)
        return _scores(subject, subject.load(folder))


def _tokenized(subject: Subject, saved_again: bool = False) -> list[Any]:
    cls = subject.named(subject.family.tokenizer)
    tokenizer = cls.from_pretrained(subject.saved / "tokenizer")
    if saved_again:
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            tokenizer = cls.from_pretrained(folder)
    tokenizer.padding_side = "left"
    batch = dict(tokenizer(_TEXTS, padding=tokenizer.pad_token_id is not None))
    texts = [tokenizer.batch_decode(batch["input_ids"], skip_special_tokens=skip) for skip in (False, True)]
    return [batch, texts, len(tokenizer), tokenizer.eos_token_id, tokenizer.encode(_TEXTS[0], _TEXTS[1])]


CHECKS: dict[str, Callable[[Subject], Any]] = {
    "logits": _logits,
    "greedy": partial(_generated, do_sample=False),
    "unpadded": partial(_generated, rows=slice(1, None), do_sample=False),
    "uncached": partial(_generated, do_sample=False, use_cache=False),
    "embeddings": partial(_generated, embed=True, do_sample=False),
    "sampled": partial(_generated, do_sample=True),
    "beams": partial(_generated, do_sample=False, num_beams=2),
    "training": _trained,
    "checkpointing": partial(_trained, gradient_checkpointing=True),
    "reload": _reloaded,
    "tokenizer": _tokenized,
    "tokenizer reload": partial(_tokenized, saved_again=True),
}


def _attempt(name: str, check: Callable[[], Any]) -> dict[str, Any]:
    torch.manual_seed(0)
    try:
        return {"value": check()}
    except Exception as error:
        print(f"{name}: {traceback.format_exc()}", file=sys.stderr, flush=True)
        return {"error": f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"}


def _measure(subject: Subject, write: bool) -> dict[str, Any]:
    name = subject.family.name
    if write:
        _attempt(f"{name} write", subject.write)
    checks = {check: run for check, run in CHECKS.items() if "tokenizer" not in check or subject.family.tokenizer}
    return {check: _attempt(f"{name} {check}", partial(run, subject)) for check, run in checks.items()}


def main(verb: str, sources: str, models: str, results: str, *names: str) -> None:
    """Each family runs in a fork, since their modules have the same names and some patch transformers."""
    if verb == "read":
        importlib.import_module("compatfix").apply()
    for name in names:
        if not os.fork():
            found = _measure(Subject(BY_NAME[name], Path(sources, name), Path(models, name)), verb == "write")
            Path(results, f"{name}.json").write_text(json.dumps(found))
            os._exit(0)
        os.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
