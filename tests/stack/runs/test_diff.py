"""The trace of real runs: one cause is planted for each stage, and runs that are the same are called so."""

import dataclasses
import multiprocessing
import os
import types
from functools import partial
from pathlib import Path

import accelerate
import pytest
import torch
import transformers

import compatfix
from compatfix import cli
from compatfix.cli import diff
from compatfix.comparing import capturing
from compatfix.core.declarations import SCRATCH
from compatfix.probes.kit import data, models, ranks, training

pytestmark = pytest.mark.on(transformers=("4.38.0",))
RECORDS = Path(__file__).parents[2] / "core" / "records"
ROWS = data.tokens(24, ragged=True)


def recording(folder):
    """From here this process is as under `run --record`, and ends with its third step."""
    folder.mkdir(exist_ok=True)
    os.environ[SCRATCH] = str(folder)


def in_a_recording(folder, action):
    child = multiprocessing.get_context("fork").Process(target=lambda: (recording(folder), action()))
    child.start()
    child.join()
    assert child.exitcode == 0
    return folder


def trained(make=models.llama, rows=ROWS, **options):
    options = {"gradient_accumulation_steps": 2, "max_steps": 4, "learning_rate": 1e-3, **options}
    trainer = training.trainer_for(make(), rows, **options)
    trainer.train()
    return trainer


def traced(folder, *args, **options):
    return in_a_recording(folder, partial(trained, *args, **options))


def saved(folder, *args, **options):
    trained(*args, **options).save_model(str(folder))
    return folder


def frozen_head():
    model = models.llama()
    model.lm_head.requires_grad_(False)
    return model


def dropping(seed):
    model = models.llama(attention_dropout=0.5)
    model.register_forward_pre_hook(lambda *_: torch.rand(seed) is None or None)
    return model


def redrawn():
    model = models.llama()
    torch.nn.init.normal_(model.lm_head.weight, std=float(model.lm_head.weight.detach().std()))
    return model


PLANTED = {
    "weights, by the seed": ({"make": redrawn}, "seed"),
    "data, by the batch": ({"per_device_train_batch_size": 4}, "per_device_train_batch_size"),
    "weights": ({"make": partial(models.llama, initializer_range=0.03)}, "config.initializer_range"),
    "data": ({"data_seed": 7}, "data_seed"),
    "loss": ({"label_smoothing_factor": 0.3}, "label_smoothing_factor"),
    "gradient": ({"make": frozen_head}, "trainable_values"),
    "update": ({"weight_decay": 0.1}, "weight_decay"),
    "update, by the rate": ({"warmup_steps": 2}, "warmup_steps"),
    "update, in a later step": ({"adam_beta1": 0.5}, "adam_beta1"),
}


@pytest.mark.parametrize("case", PLANTED)
def test_a_planted_cause_is_named_with_its_stage(case, tmp_path):
    compatfix.apply(strict=True)
    options, cause = PLANTED[case]
    answer = diff.compare(traced(tmp_path / "a"), traced(tmp_path / "b", logging_steps=3, **options))
    assert (answer.found.stage, [one.name for one in answer.causes]) == (case.partition(",")[0], [cause])


@pytest.mark.parametrize(("bf16", "stage"), [(False, "loss"), (True, "gradient")])
def test_dropout_alone_is_called_so(bf16, stage, tmp_path):
    compatfix.apply(strict=True)
    answer = diff.compare(*(traced(tmp_path / str(seed), partial(dropping, seed), bf16=bf16) for seed in (1, 50)))
    assert (answer.found.stage, [one.kind for one in answer.causes]) == (stage, ["randomness"])


@pytest.mark.parametrize("rate", [1e-5, 1e-3])
def test_weights_in_bf16_hide_no_other_update_and_their_rounding_is_none(rate, tmp_path):
    def run(name, dtype=torch.bfloat16, attention="eager", **options):
        make = partial(models.llama, hidden_size=64, attn_implementation=attention)
        return traced(tmp_path / name, lambda: make().bfloat16().to(dtype), learning_rate=rate, **options)

    compatfix.apply()  # the watch warns of these runs
    first = run("a")
    assert diff.compare(first, run("same", attention="sdpa")).found is None
    answer = diff.compare(first, run("sgd", optim="sgd"))
    assert (answer.found.stage, answer.causes[0].name) == ("update", "optim")
    answer = diff.compare(first, run("float32", torch.float32))  # at the low rate, bf16 loses most of the update
    assert [one.name for one in answer.causes] == ["dtype"] and (answer.found or rate == 1e-3)


def test_each_layer_of_a_deep_model_is_seen(tmp_path):
    def make(factor):
        model = models.llama(num_hidden_layers=24)
        model.model.layers[5].mlp.up_proj.weight.data.mul_(factor)
        return model

    compatfix.apply(strict=True)
    found = diff.compare(*(traced(tmp_path / str(one), partial(make, one), max_steps=1) for one in (1, 2))).found
    assert (found.stage, found.names) == ("weights", ("model.layers.*.mlp.up_proj.weight",))


@pytest.mark.on(transformers=("5.19.0",))
def test_what_compatfix_changes_is_named_as_its_fix(tmp_path):
    classifier = partial(traced, make=partial(models.bert, "ForSequenceClassification"), rows=data.classes(24))
    compatfix.apply(only=["run-record"])
    unpatched = classifier(tmp_path / "a")
    compatfix.apply()
    answer = diff.compare(unpatched, classifier(tmp_path / "b"))
    assert (answer.found.stage, answer.found.ratio) == ("loss", pytest.approx(0.5))
    assert [one.name for one in answer.causes] == ["gradient-accumulation"]


@pytest.mark.parametrize(
    "options",
    [{}, {"bf16": True}, {"make": lambda: models.llama(attention_dropout=0.5)}],
    ids=["float32", "bf16", "dropout"],
)
def test_the_same_run_is_the_same_on_another_number_of_threads(options, tmp_path, capsys):
    compatfix.apply(strict=True)
    first = traced(tmp_path / "a", **options)
    torch.set_num_threads(2)
    assert cli.main(["diff", str(first), str(traced(tmp_path / "b", gradient_checkpointing=True, **options))]) == 0
    assert capsys.readouterr().out.endswith("The same for the first 3 steps.\n")


def portable():
    """Releases draw a new model's weights in different ways."""
    model, generator = models.bert("ForMaskedLM"), torch.Generator().manual_seed(0)
    for name, weight in sorted(model.named_parameters(), key=lambda pair: pair[0]):
        weight.data.copy_(0.1 * torch.randn(weight.shape, generator=generator) + ("Norm.weight" in name))
    return model


@pytest.mark.on(transformers=("4.46.0",))
def test_this_release_trains_what_4_46_did_under_compatfix(tmp_path):
    compatfix.apply(strict=True)
    assert diff.compare(RECORDS / "1.3.0.json", traced(tmp_path, portable))[:2] == (None, 3)


def test_tensors_that_are_renamed_still_match(tmp_path):
    class Wrapped(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.language_model = models.llama()

        def forward(self, input_ids, labels):
            return self.language_model(input_ids, labels=labels)

    compatfix.apply(strict=True)
    assert diff.compare(traced(tmp_path / "a"), traced(tmp_path / "b", Wrapped)).found is None


@pytest.mark.parametrize("place, token", [(0, "bos"), (-1, "eos")])
def test_a_token_that_is_both_bos_and_eos_is_named_by_its_place(place, token, tmp_path):
    collator = partial(data.collate)
    collator.tokenizer = types.SimpleNamespace(bos_token_id=2, eos_token_id=2, save_pretrained=id)
    marked = [{**row, "input_ids": row["input_ids"].clone()} for row in ROWS]
    for row in marked:
        row["input_ids"][place] = 2
    compatfix.apply()
    runs = [
        traced(tmp_path / name, rows=rows, parts={"data_collator": collator})
        for name, rows in {"a": ROWS, "b": marked}.items()
    ]
    assert [one.name for one in diff.compare(*runs).causes] == [token]
    doubled = traced(tmp_path / "c", rows=marked, parts={"data_collator": collator}, per_device_train_batch_size=4)
    assert [one.name for one in diff.compare(runs[1], doubled).causes] == ["per_device_train_batch_size"]


@pytest.mark.parametrize(
    ("options", "stage", "causes"),
    [
        ({}, None, []),
        ({"label_smoothing_factor": 0.3}, None, ["label_smoothing_factor"]),
        ({"per_device_train_batch_size": 4}, "data", ["per_device_train_batch_size"]),
        ({"warmup_steps": 2}, "update", ["warmup_steps"]),
    ],
    ids=str,
)
def test_saved_models_are_compared_by_shapes_and_settings(options, stage, causes, tmp_path):
    compatfix.apply(strict=True)
    firsts, other = (traced(tmp_path / "a"), saved(tmp_path / "b")), saved(tmp_path / "c", **options)
    for answer in (diff.compare(first, other) for first in firsts):
        assert (answer.found and answer.found.stage, [one.name for one in answer.causes]) == (stage, causes)
        assert "gradient" in answer.not_compared and answer.differs == bool(options)


@dataclasses.dataclass
class Own(transformers.TrainingArguments):
    customer: str = "private_customer"
    account: int = 424242


def test_the_record_is_small_and_holds_nothing_private(tmp_path):
    def make():
        return models.llama(num_hidden_layers=32, id2label={0: "private_label"}, num_labels=1, source="private_source")

    compatfix.apply(strict=True)
    trainer = transformers.Trainer(
        make(),
        training.arguments(cls=Own, max_steps=3, hub_token="hf_private", run_name="private_run"),
        data.collate,
        ROWS,
    )
    trainer.train()
    trainer.save_model(str(tmp_path))
    text = (tmp_path / "compatfix.json").read_text().replace("hub_private_repo", "")
    assert len(text) < 32_000 and '"trace"' in text and not any(one in text for one in ("private", "424242", "/"))


def test_on_two_ranks(tmp_path):
    def run(folder, **options):
        recording(folder)
        capturing.end = lambda: None  # each rank has still to answer
        trained(**options)

    compatfix.apply(strict=True)
    for name, options in {"a": {}, "b": {}, "c": {"max_grad_norm": 0.01, "optim": "sgd"}}.items():
        ranks.on_two_ranks(partial(run, tmp_path / name, **options))
    assert diff.compare(tmp_path / "a", tmp_path / "b").found is None
    assert diff.compare(tmp_path / "a", tmp_path / "c").found.stage == "update"


@pytest.mark.parametrize(
    ("options", "where", "cause"),
    [
        ({"momentum": 0.5}, ("update", 2), "optimizer.momentum"),
        ({"head_rate": 0.05}, ("update", 1), "optimizer.lr"),
        ({"warmup": 4}, ("update", 1), "schedule"),
        ({"clip": 0.01}, ("gradient", 1), "clipping"),
    ],
    ids=str,
)
def test_in_a_loop_that_is_written_by_hand(options, where, cause, tmp_path):
    def steps(momentum=0.9, head_rate=0.1, warmup=1, clip=1e9):
        accelerator, model = accelerate.Accelerator(cpu=True), models.llama()
        groups = [{"params": model.model.parameters()}, {"params": model.lm_head.parameters(), "lr": head_rate}]
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(groups, 0.1, momentum))
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / warmup, 1))
        for row in ROWS[:4]:
            accelerator.backward(model(**data.collate([row])).loss)
            accelerator.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

    def loop(name, **options):
        return in_a_recording(tmp_path / name, partial(steps, **options))

    compatfix.apply(strict=True)
    assert diff.compare(loop("a"), loop("b"))[:2] == (None, 3)
    answer = diff.compare(tmp_path / "a", loop("c", **options))
    assert (answer.found[:2], [one.name for one in answer.causes]) == (where, [cause])
