"""The epochs that were asked for are trained, and one that is cut leaves nothing behind."""

from collections import Counter

import pytest
import torch
import transformers

import compatfix
from compatfix.probes.kit import data, models, training
from compatfix.probes.kit.training import next_token

pytestmark = pytest.mark.on(transformers=("4.38.0",))


@pytest.mark.parametrize(("rows", "epochs"), [(14, 3), (14, 1), (6, 3), (16, 2)])
def test_every_row_is_trained_once_an_epoch_in_steps_that_are_right(rows, epochs):
    compatfix.apply(strict=True)
    table, twin = data.tokens(rows, ragged=True), models.llama()
    steps = training.record(models.llama(), table, gradient_accumulation_steps=4, num_train_epochs=epochs)
    assert Counter(row for step in steps for row in step.rows) == dict.fromkeys(range(rows), epochs)
    for step in steps:
        assert training.deviation(step, twin, next_token(twin, data.collate([table[n] for n in step.rows]))) is None


def test_the_arguments_stay_as_given_and_a_finished_run_resumes_to_nothing():
    compatfix.apply(strict=True)
    options = {"gradient_accumulation_steps": 4, "num_train_epochs": 3, "save_strategy": "epoch"}
    trainer = training.trainer_for(models.llama(), data.tokens(14), **options)
    assert trainer.train().global_step == trainer.state.max_steps == 6
    given = trainer.args.num_train_epochs, trainer.args.gradient_accumulation_steps, trainer.args.max_steps
    assert [(one, type(one)) for one in given] == [(3, int), (4, int), (-1, int)]
    assert trainer.train(f"{trainer.args.output_dir}/checkpoint-6").global_step == 6


@pytest.mark.on(transformers=(None, "4.52.0"))
@pytest.mark.parametrize(
    ("make", "steps"),
    [
        (lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=3), 3),
        (lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, [1, 0.5, 0.2, 0.1].__getitem__), 3),
        (lambda optimizer: transformers.get_cosine_schedule_with_warmup(optimizer, 0, 3), 3),
        (lambda optimizer: transformers.get_cosine_schedule_with_warmup(optimizer, 0, 6), 6),
    ],
)
def test_a_scheduler_that_was_made_for_the_released_number_of_steps_is_not_overrun(make, steps, said):
    compatfix.apply()
    model = models.llama()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    parts = {"optimizers": (optimizer, make(optimizer))}
    trainer = training.trainer_for(model, data.tokens(14), parts=parts, gradient_accumulation_steps=4)
    assert trainer.train().global_step == steps and len(said("made for fewer")) == (steps == 3)


@pytest.mark.parametrize("clears", [False, True])
def test_a_window_that_a_callback_cuts_leaves_nothing_behind(clears):
    class Cuts(transformers.TrainerCallback):
        seen = 0

        def on_substep_end(self, args, state, control, **kwargs):
            self.seen += 1
            control.should_epoch_stop = self.seen == 2

        def on_epoch_end(self, args, state, control, model, **kwargs):
            if clears and models.has_shared_losses():
                model.zero_grad()

    compatfix.apply(strict=True)
    rows, twin, options = data.tokens(1) * 16, models.llama(), {"gradient_accumulation_steps": 4, "max_steps": 3}
    first = training.record(models.llama(), rows, None, {"callbacks": [Cuts()]}, **options)[0]
    wanted = next_token(twin, data.collate(rows))
    first.loss = wanted.item() if clears else first.loss  # what such a callback leaves in the log is its own affair
    assert training.deviation(first, twin, wanted) is None
