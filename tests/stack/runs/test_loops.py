"""Loops that are written by hand around an Accelerator get the watch and the record."""

import copy
import gc
import json
import weakref
from contextlib import nullcontext

import accelerate
import pytest
import torch

import compatfix
from compatfix import cli
from compatfix.probes.kit import data, models, ranks, training

pytestmark = pytest.mark.on(transformers=("4.38.0",))


def loop(habit="", steps=1, rows=32, model=None, resume=None):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=steps)
    model = model or models.llama()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    if habit == "a new head":
        model.lm_head = torch.nn.Linear(16, data.WORDS)
    plain = torch.utils.data.DataLoader(data.tokens(rows), 2, collate_fn=data.collate)
    if habit == "prepared one by one":
        optimizer, model, loader = map(accelerator.prepare, (optimizer, model, plain))
    else:
        model, optimizer, loader = accelerator.prepare(model, optimizer, plain)
    if resume:
        accelerator.load_state(resume)
    forward = torch.compile(model, backend="eager", fullgraph=True) if habit == "compiled afterwards" else model
    for number, batch in enumerate(plain if habit == "an unprepared loader" else loader, 1):
        with nullcontext() if habit in ("no context", "by hand") else accelerator.accumulate(model):
            loss = forward(**batch).loss
            if habit == "zeroed before backward":
                optimizer.zero_grad()
            loss.backward() if habit == "torch's backward" else accelerator.backward(loss)
            if habit == "zeroed before the step":
                optimizer.zero_grad()
            if habit != "by hand" or number % 4 == 0:
                optimizer.step()
                if habit not in ("never zeroed", "zeroed before backward"):
                    optimizer.zero_grad(set_to_none=habit != "zeros")
    return accelerator, model


def names():
    assert compatfix.status()["watch"].state == "applied"
    return [warning.partition(":")[0] for warning in compatfix.status().warnings]


@pytest.mark.parametrize(
    ("habit", "steps", "name"),
    [
        ("a new head", 1, "stale-optimizer"),
        ("zeroed before the step", 1, "missing-gradient"),
        ("never zeroed", 2, "never-zeroed"),
        ("no context", 4, "unused-accumulation"),
    ],
)
def test_a_slip_is_told(habit, steps, name):
    compatfix.apply()
    loop(habit, steps)
    assert name in names() and len(names()) == 1


@pytest.mark.parametrize(
    ("habit", "steps"),
    [("", 4), ("by hand", 1), ("by hand", 4), ("zeros", 2)]
    + [
        (one, 1) for one in ("zeroed before backward", "torch's backward", "prepared one by one", "compiled afterwards")
    ],
)
def test_a_sound_loop_is_silent_and_trains_the_same_weights(habit, steps):
    stock = loop(habit, steps)[1]
    compatfix.apply(strict=True)
    model = loop(habit, steps)[1]
    assert names() == [] and all(map(torch.equal, model.parameters(), stock.parameters()))
    assert not model._forward_hooks and not model._forward_pre_hooks


@pytest.mark.parametrize("habit", ["", "an unprepared loader"])
def test_on_two_ranks(habit):
    compatfix.apply()
    assert ranks.on_two_ranks(lambda: loop(habit) and names()) == ["repeated-rows"] * bool(habit)


def test_ranks_that_take_uneven_numbers_of_steps_do_not_hang():
    def run():
        accelerator = accelerate.Accelerator(cpu=True)
        model = accelerator.prepare_model(models.llama(), evaluation_mode=True)
        optimizer = accelerator.prepare(torch.optim.SGD(model.parameters(), 0.1))
        for row in data.tokens(4 - 3 * accelerator.process_index):
            accelerator.backward(model(**data.collate([row])).loss)
            optimizer.step()
            optimizer.zero_grad()
        return ranks.from_both(names())

    compatfix.apply(strict=True)
    assert ranks.on_two_ranks(run) == [[], []]


def test_a_loop_that_is_too_short_to_judge_leaves_a_model_that_copies_and_is_freed():
    compatfix.apply(strict=True)
    accelerator, model = loop(rows=2)
    twin, weight = copy.deepcopy(model), weakref.ref(model.lm_head.weight)
    assert not twin._forward_hooks and not twin._forward_pre_hooks
    del accelerator, model
    gc.collect()
    gc.collect()
    assert weight() is None


def test_free_memory_frees_the_optimizer():
    compatfix.apply(strict=True)
    accelerator = loop()[0]
    optimizer = weakref.ref(accelerator._optimizers[0].optimizer)
    accelerator.free_memory()
    assert optimizer() is None


@pytest.mark.parametrize("own", [False, True])
def test_shifted_labels_are_told_only_if_the_models_loss_is_used(own):
    compatfix.apply()
    accelerator, model = accelerate.Accelerator(cpu=True), models.llama()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    for row in data.tokens(4):
        batch = data.collate([{**row, "labels": row["labels"].roll(-1)}])
        accelerator.backward(training.same_position(model, batch) if own else model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
    assert names() == ["labels-shifted"] * (not own)


def test_inference_is_not_watched_and_a_trainer_only_once(said):
    compatfix.apply()
    assert not accelerate.Accelerator(cpu=True).prepare(models.llama())._forward_pre_hooks
    training.trainer_for(models.llama().bfloat16(), data.tokens(8), max_steps=4, learning_rate=1e-6).train()
    assert len(said("unchanged-weights")) == 1


def test_what_is_saved_has_a_record_that_doctor_reads(tmp_path, capsys):
    compatfix.apply()
    loop("never zeroed", 2)[0].save_state(tmp_path / "state")
    accelerator, model = loop(steps=2, resume=tmp_path / "state")
    accelerator.save_model(model, tmp_path / "model")
    record = json.loads((tmp_path / "model" / "compatfix.json").read_text())
    facts = [(one["loop"], one["first_step"], one["last_step"], len(one["warnings"])) for one in record["parts"]]
    assert facts == [("accelerate", 0, 8, 1), ("accelerate", 8, 16, 0)]
    assert cli.main(["doctor", "--json", str(tmp_path / "model")]) == 0
    assert [one["id"] for one in json.loads(capsys.readouterr().out)["concerns"]] == ["watch"]
