"""The checks of the first batches, with real tokenizers. Each mistake is told by name, and its look-alike is not."""

import subprocess
import sys
from functools import cache, partial

import pytest
import torch
import transformers

import compatfix
from compatfix.core.invariants import INVARIANTS
from compatfix.probes.kit import data, models, ranks, training

pytestmark = pytest.mark.on(transformers=("4.38.0",))
CHAT, GPT2, BERT = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2", "google-bert/bert-base-uncased"
WORDS = "the ferry leaves at seven and in winter it is still dark when crew stack bicycles by rail".split()  # noqa: SIM905
TEXTS = [" ".join(WORDS[start % 11 : start % 11 + 3 + start % 5]) for start in range(24)]
load = cache(transformers.AutoTokenizer.from_pretrained)


def padded(rows, tokenizer, side="right", mask=True, scored=False, labels=lambda ids: ids):
    tokenizer.padding_side = side
    batch = dict(tokenizer.pad({"input_ids": rows}, return_tensors="pt"))
    batch["labels"] = labels(batch["input_ids"].masked_fill((batch["attention_mask"] == 0) & (not scored), -100))
    return batch if mask else {name: batch[name] for name in ("input_ids", "labels")}


def told(rows, name=GPT2, make=models.llama, prepare=lambda model: None, loader=None, **collating):
    """The invariants that a run breaks. `rows` makes them from the tokenizer."""
    compatfix.apply()
    tokenizer = load(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = make(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    prepare(model)
    collator = partial(padded, tokenizer=tokenizer, **collating)
    collator.tokenizer = tokenizer
    options = {"per_device_train_batch_size": 4, "max_steps": 3, "optim": "sgd", **(loader or {})}
    training.trainer_for(model, rows(tokenizer), parts={"data_collator": collator}, **options).train()
    assert compatfix.status()["watch"].state == "applied"
    return [warning.partition(":")[0] for warning in compatfix.status().warnings]


def texts(start="", end="<|endoftext|>"):
    return lambda tokenizer: tokenizer([start + text + end for text in TEXTS]).input_ids


def chats(tokenizer, start=""):
    turns = ([{"role": "user", "content": "go on"}, {"role": "assistant", "content": text}] for text in TEXTS)
    return [tokenizer(start + tokenizer.apply_chat_template(one, tokenize=False)).input_ids for one in turns]


def blocks(tokenizer):
    return torch.tensor(tokenizer(" ".join(TEXTS)).input_ids[:96]).view(12, 8).tolist()


def cut_examples(tokenizer):
    return [tokenizer(f"Say it: {text} and so on").input_ids[:8] for text in TEXTS]


def grown(model, trained=False):
    model.resize_token_embeddings(model.config.vocab_size + 1)
    model.get_input_embeddings().requires_grad_(trained)


def with_a_new_token(tokenizer):
    return [[len(tokenizer), *row] for row in texts()(tokenizer)]


class Split(data.Stream):
    def __iter__(self):
        return iter(self.rows[torch.utils.data.get_worker_info().id :: 2])


def classifier(pad, **options):
    return models.llama("ForSequenceClassification", **options, pad_token_id=pad)


def masked_lm(vocab_size, eos_token_id):
    return models.build("BertForMaskedLM", transformers.BertConfig(**models.LAYERS, vocab_size=vocab_size))


def tagger(vocab_size, eos_token_id):
    return models.build("BertForTokenClassification", transformers.BertConfig(**models.LAYERS, vocab_size=vocab_size))


BY_ROW, WORKERS = {"labels": lambda ids: ids[:, 0] % 3}, {"dataloader_num_workers": 2}
CASES = {
    "no-end-token": (partial(told, texts(end="")), partial(told, blocks)),
    "no-end-token, behind a prompt": (
        partial(told, cut_examples, labels=lambda ids: ids.index_fill(1, torch.arange(3), -100)),
        partial(told, texts(end=" ### End")),
    ),
    "double-bos": (partial(told, partial(chats, start="<|im_start|>"), CHAT), partial(told, chats, CHAT)),
    "padding-scored": (partial(told, texts(), scored=True), partial(told, texts(start="<|endoftext|>"), side="left")),
    "padding-scored, by a tagger": (
        partial(told, texts(end=""), BERT, tagger, scored=True, labels=lambda ids: ids * 0),
        partial(told, texts(end=""), BERT, tagger, labels=lambda ids: ids.clamp(max=0)),
    ),
    "padding-attended": (partial(told, texts(), side="left", mask=False), partial(told, texts(), mask=False)),
    "padding-attended, by an encoder": (
        partial(told, texts(end=""), BERT, masked_lm, mask=False),
        partial(told, texts(end=""), BERT, masked_lm),
    ),
    "padding-pooled": (
        partial(told, texts(end=""), make=partial(classifier, 0), **BY_ROW),
        partial(told, texts(end=""), make=partial(classifier, 50256), **BY_ROW),
    ),
    "labels-shifted": (
        partial(told, texts(), labels=lambda ids: ids.roll(-1, 1).index_fill(1, torch.tensor(ids.shape[1] - 1), -100)),
        partial(told, lambda tokenizer: [[7] * (9 + n) + [50256] for n in range(12)]),
    ),
    "repeated-rows": (
        partial(told, lambda tokenizer: data.Stream(texts()(tokenizer)), loader=WORKERS),
        partial(told, lambda tokenizer: Split(texts()(tokenizer)), loader=WORKERS),
    ),
    "untrained-tokens": (
        partial(told, with_a_new_token, prepare=grown),
        partial(told, with_a_new_token, prepare=partial(grown, trained=True)),
    ),
    "unknown-tokens": (
        partial(told, lambda tokenizer: tokenizer(["𐌰𐌱 " * (6 + n) for n in range(12)]).input_ids, BERT, masked_lm),
        partial(told, lambda tokenizer: tokenizer([f"{text} 𐌰" for text in TEXTS]).input_ids, BERT, masked_lm),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_mistake_is_told_and_its_look_alike_is_not(case):
    broken, healthy = CASES[case]
    assert (broken(), healthy()) == ([case.partition(",")[0]], [])


@pytest.mark.parametrize("overlap", [False, True])
def test_windows_of_a_corpus_need_no_stop_token(overlap):
    def windows(tokenizer):
        corpus = tokenizer(" ".join(TEXTS).upper() if overlap else " ".join(TEXTS)).input_ids
        return [corpus[start * (4 if overlap else 9) :][: 9 + start % 3] for start in range(12)]

    assert told(windows) == []


def test_labels_that_an_override_scores_in_its_own_way_are_its_own_affair():
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return training.same_position(model, inputs)

    compatfix.apply(strict=True)
    shifted = [{**row, "labels": row["labels"].roll(-1)} for row in data.tokens(8)]
    training.trainer_for(models.llama(), shifted, Own, max_steps=3).train()
    with pytest.raises(compatfix.BrokenInvariantError, match="labels-shifted"):
        training.trainer_for(models.llama(), shifted, max_steps=3).train()


@pytest.mark.parametrize("rows", [16, 2])
def test_ranks_that_read_the_same_rows_but_not_a_set_that_fits_one_batch(rows):
    class Unsharded(transformers.Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(self.train_dataset, 2, collate_fn=data.collate)

    def warnings():
        training.trainer_for(models.llama(), data.tokens(rows), Unsharded, max_steps=3).train()
        return [one.partition(":")[0] for one in compatfix.status().warnings]

    compatfix.apply()
    assert ranks.on_two_ranks(warnings) == ["repeated-rows"] * (rows > 2)


SCRIPT = f"""
import transformers
from compatfix.probes.kit import models, training
tokenizer = transformers.AutoTokenizer.from_pretrained({GPT2!r}, pad_token="<|endoftext|>")
rows = [tokenizer("Say it." + " Yes" * n + tokenizer.eos_token).input_ids for n in range(1, 5)]
rows = [{{"input_ids": row, "labels": [-100] * 3 + row[3:]}} for row in rows]
parts = {{"data_collator": transformers.DataCollatorForSeq2Seq(tokenizer)}}
training.trainer_for(models.llama(vocab_size=len(tokenizer)), rows, parts=parts, per_device_train_batch_size=4).train()
"""


def test_run_check_shows_a_row_as_the_model_gets_it():
    command = [sys.executable, "-m", "compatfix", "run", "--check", "-c", SCRIPT]
    done = subprocess.run(command, capture_output=True, text=True)
    _, masked, scored, padding, *_ = map(str.split, done.stdout.splitlines())
    assert (done.returncode, masked, scored[1], padding[0]) == (0, ["masked", "3", "Say", "it."], "loss", "padding")
    assert scored[-1] == "Yes<|endoftext|>" and "\x1b" not in done.stdout
    listed = " ".join(done.stdout.split())
    assert all(f" {name}" in listed for name in INVARIANTS) and "passed no-end-token" in listed
    assert "not run rank-drift: the run is not under DDP" in listed
