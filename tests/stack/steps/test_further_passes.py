"""A second loss that is given the count keeps its weight, whoever takes its gradient."""

import pytest
import torch
import transformers

import compatfix
from compatfix.probes.kit import data, models, training
from compatfix.probes.kit.training import next_token, same_position

pytestmark = pytest.mark.on(transformers=("5.19.0",))
ROWS = data.tokens(16, ragged=True)
CASES = {"masked": (lambda: models.bert("ForMaskedLM"), same_position), "gpt2": (models.gpt2, next_token)}
PASSES = {
    "accelerate": lambda self, *args, **count: self.accelerator.backward(self.compute_loss(*args, **count)),
    "torch": lambda self, *args, **count: self.compute_loss(*args, True, **count)[0].backward(),
    "the model": lambda self, model, inputs, **count: model(**inputs, **count).loss.backward(),
}


def attacked(batch):
    return {**batch, "input_ids": batch["input_ids"].flip(1)}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("how", PASSES)
@pytest.mark.parametrize("first", [False, True], ids=["after upstream's", "before upstream's"])
def test_both_passes_are_the_windows_mean(case, how, first):
    class Twice(transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = None if first else super().training_step(model, dict(inputs), num_items_in_batch)
            PASSES[how](self, model, attacked(inputs), num_items_in_batch=num_items_in_batch)
            return super().training_step(model, dict(inputs), num_items_in_batch) if first else loss

    compatfix.apply(strict=True)
    make, objective = CASES[case]
    for step in training.record(make(), ROWS, Twice, gradient_accumulation_steps=4, max_steps=2):
        twin, batch = make(), data.collate([ROWS[number] for number in step.rows])
        (objective(twin, batch) + objective(twin, attacked(batch))).backward()
        assert torch.allclose(step.gradient, training.gradient_of(twin.parameters()), atol=1e-5)


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("first", [False, True])
def test_a_pass_without_the_count_is_the_windows_mean_too(by_hand, first):
    class Plain(transformers.Trainer):
        def training_step(self, model, inputs, *count):
            loss = None if first else super().training_step(model, dict(inputs), *count)
            same_position(model, attacked(inputs)).backward()
            return super().training_step(model, dict(inputs), *count) if first else loss

    class Divides(transformers.Trainer):
        def training_step(self, model, inputs, *count):
            loss = super().training_step(model, dict(inputs), *count)
            (same_position(model, attacked(inputs)) / self.args.gradient_accumulation_steps).backward()
            return loss

    compatfix.apply(strict=True)
    make, rows, options = CASES["masked"][0], data.tokens(16), {"gradient_accumulation_steps": 4, "max_steps": 2}
    for step in training.record(make(), rows, Divides if by_hand else Plain, **options):
        twin, batch = make(), data.collate([rows[number] for number in step.rows])
        (same_position(twin, batch) + same_position(twin, attacked(batch))).backward()
        assert torch.allclose(step.gradient, training.gradient_of(twin.parameters()), atol=1e-5)


def test_a_backward_pass_inside_compute_loss_leaves_the_step_as_released(said):
    class Inside(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            super().compute_loss(model, attacked(inputs), **options).backward()
            return super().compute_loss(model, inputs, **options)

    def gradient():
        return training.record(CASES["masked"][0](), ROWS, Inside, gradient_accumulation_steps=4, max_steps=1)[
            0
        ].gradient

    stock = gradient()
    compatfix.apply(strict=True)
    assert torch.equal(gradient(), stock) and said("a custom backward pass")
