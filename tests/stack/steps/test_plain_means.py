"""A user's undeclared loss gets the factor if it is plainly a mean, and is left if it may be divided by hand."""

from functools import partial

import pytest
import torch
import transformers
from torch.nn import functional as F

import compatfix
from compatfix.probes.kit import data, models, ranks, training

from ..distributed.test_ranks import averaging

pytestmark = pytest.mark.on(transformers=("4.46.0",))
ROWS, WEIGHTS = data.classes(16), torch.tensor([1.0, 2.0, 3.0])
ce, each = F.cross_entropy, partial(F.cross_entropy, reduction="none")


def kl(logits, reduction="batchmean"):
    return F.kl_div((logits / 2).log_softmax(-1), WEIGHTS.softmax(-1).expand_as(logits), reduction=reduction)


class Criterion(torch.nn.Module):
    scale = torch.full((3,), 0.25)
    gradient_accumulation_steps = 4

    def forward(self, logits, labels):
        return (each(logits, labels) * self.scale[labels] * (self.gradient_accumulation_steps == 4)).mean()


def with_a_local_name(logits, labels):
    accumulated = ce(logits, labels)
    return accumulated


STEPS, CRITERION = 4, Criterion()
MEANS = {
    "a local variable's name": with_a_local_name,
    "class weights": lambda x, y: ce(x, y, weight=WEIGHTS),
    "smoothed": lambda x, y: ce(x, y, weight=WEIGHTS, label_smoothing=0.1),
    "soft labels": lambda x, y: ce(x, F.one_hot(y, 3) * 0.9 + 0.1 / 3),
    "focal": lambda x, y: (0.25 * (1 - (-each(x, y)).exp()) ** 2 * each(x, y)).mean(),
    "weights by row": lambda x, y: (each(x, y) * WEIGHTS[y]).mean(),
    "multi-label": lambda x, y: F.binary_cross_entropy_with_logits(x, F.one_hot(y, 3).float(), pos_weight=WEIGHTS),
    "distillation": lambda x, y: 0.7 * ce(x, y) + 0.3 * 4 * kl(x),
    "mostly distillation": lambda x, y: 0.1 * ce(x, y) + 0.9 * 4 * kl(x),
    "two tasks": lambda x, y: (ce(x, y) + F.mse_loss(x[:, 0], y.float())) / 2,
    "a penalty": lambda x, y: ce(x, y) + 0.01 * x.square().mean(),
    "a second task by a quarter": lambda x, y: ce(x, y) + 0.25 * F.mse_loss(x[:, 0], y.float()),
    "pairwise": lambda x, y: -F.logsigmoid(x[:, 0] - x[:, 1]).mean(),
}
BY_HAND = {
    "a literal": lambda x, y: ce(x, y) / 4,
    "a product": lambda x, y: 0.25 * ce(x, y),
    "in two steps": lambda x, y: ce(x, y) / 2 / 2,
    "a tensor": lambda x, y: ce(x, y) / torch.tensor(4.0),
    "in place": lambda x, y: ce(x, y).div_(4),
    "a share": lambda x, y: ce(x, y) * 0.4,
    "under the mean": lambda x, y: (each(x, y) / 4).mean(),
    "under the weights": lambda x, y: (each(x, y) / 4 * WEIGHTS[y]).mean(),
    "a mean of a scalar": lambda x, y: (ce(x, y, reduction="sum") / 8).mean(),
    "a stack": lambda x, y: torch.stack([ce(x, y, reduction="sum") / 8] * 2).mean(),
    "a sum": lambda x, y: ce(x, y, reduction="sum"),
    "a sum over the window's rows": lambda x, y: kl(x, "sum") / 8,
    "each term": lambda x, y: ce(x, y) / 4 + 250 * x.square().mean(),
    "folded into the weights": lambda x, y: 0.175 * ce(x, y) + 1.2 * kl(x),
    "after a weight": lambda x, y: 8 * ce(x, y) / 4,
    "inside the weights": lambda x, y: (each(x, y) * (WEIGHTS[y] / STEPS)).mean(),
    "inside a product": lambda x, y: (1 / STEPS * (1 - (-each(x, y)).exp()) ** 2 * each(x, y)).mean(),
    "under a sum over classes": lambda x, y: (-F.one_hot(y, 3) * x.log_softmax(-1) / 4).sum(-1).mean(),
    "in a criterion": lambda x, y: CRITERION(x, y),
    "a hook": lambda x, y: (loss := ce(x, y), loss.register_hook(lambda gradient: gradient / 4))[0],
}


def in_trainer(score):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return score(model(inputs["input_ids"]).logits, inputs["labels"])

    return models.llama("ForSequenceClassification"), Own, None


def in_function(score):
    function = lambda outputs, labels, num_items_in_batch=None: score(outputs.logits, labels)  # noqa: E731
    return models.llama("ForSequenceClassification"), None, {"compute_loss_func": function}


def in_model(score):
    class Own(transformers.LlamaForSequenceClassification):
        def forward(self, input_ids, labels=None, **kwargs):
            outputs = super().forward(input_ids)
            return outputs if labels is None else {"loss": score(outputs.logits, labels)}

    model = models.llama("ForSequenceClassification")
    model.__class__ = Own
    return model, None, None


def step_of(model, cls, parts, **options):
    return training.record(model, ROWS, cls, parts, **{"gradient_accumulation_steps": 4, "max_steps": 1, **options})[0]


def deviation(step, score, batches):
    twin = models.llama("ForSequenceClassification")
    batches = [data.collate([ROWS[number] for number in batch]) for batch in batches]
    loss = sum(score(twin(one["input_ids"]).logits, one["labels"]) for one in batches) / len(batches)
    return training.deviation(step, twin, loss)


def is_as_released(make):
    compatfix.revert()
    stock = step_of(*make())
    compatfix.apply(strict=True)
    return torch.allclose(step_of(*make()).gradient, stock.gradient, atol=1e-7)


@pytest.mark.parametrize("place", [in_trainer, in_function, in_model])
def test_a_plain_mean_is_averaged_over_the_window(place, said):
    compatfix.apply(strict=True)
    steps = {name: step_of(*place(score)) for name, score in MEANS.items()}
    assert {name: deviation(step, MEANS[name], step.batches) for name, step in steps.items()} == dict.fromkeys(MEANS)
    assert len(said("set `trainer.loss_is_scaled_for_ga = True`")) == len(MEANS)


@pytest.mark.parametrize("place", [in_trainer, in_model])
def test_a_loss_that_may_be_divided_by_hand_is_left(place, said):
    assert [name for name, score in BY_HAND.items() if not is_as_released(partial(place, score))] == []
    assert len(said("cannot tell")) == len(BY_HAND)


@pytest.mark.parametrize("in_a_function", [False, True])
def test_a_mean_whose_code_only_reads_the_count_is_left(in_a_function, said):
    """On 5.2 to 5.5.3 its gradient is right unpatched, since accelerate divides it."""

    def make(score):
        def function(outputs, labels, num_items_in_batch=None):
            return score(outputs.logits, labels, num_items_in_batch)

        class Own(transformers.Trainer):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                return function(model(inputs["input_ids"]), inputs["labels"], num_items_in_batch)

        model = models.llama("ForSequenceClassification")
        return (model, None, {"compute_loss_func": function}) if in_a_function else (model, Own, None)

    means = [lambda x, y, _: ce(x, y), lambda x, y, _: each(x, y).sum() / y.ne(-100).sum()]
    assert all(is_as_released(partial(make, score)) for score in means)
    assert len(said("cannot tell whether")) == 2 and not said("the mean over the whole batch")
    step = step_of(*make(lambda x, y, count: each(x, y).sum() / count))
    assert deviation(step, ce, step.batches) is None


class Hides(transformers.Trainer):
    """The division is inside the mean, where the graph does not show it."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return (each(model(inputs["input_ids"]).logits, inputs["labels"]) * self.weights(inputs["labels"])).mean()

    def weights(self, labels):
        return WEIGHTS[labels]


class ReadsTheSteps(Hides):
    def weights(self, labels):
        return WEIGHTS[labels] / self.args.gradient_accumulation_steps


class ReadsThemEarlier(Hides):
    def __init__(self, **parts):
        super().__init__(**parts)
        self.weights = (WEIGHTS / vars(self.args)["gradient_accumulation_steps"]).__getitem__


class CountsTheWindow(Hides):
    def get_batch_samples(self, *args):
        batches, count = super().get_batch_samples(*args)
        self.weights = (WEIGHTS / len(batches)).__getitem__
        return batches, count


class ScalesTheGradient(Hides):
    def training_step(self, model, *args):
        loss = super().training_step(model, *args)
        for weight in model.parameters() if self.accelerator.sync_gradients else ():
            weight.grad /= 4
        return loss


@pytest.mark.parametrize("cls", [ReadsTheSteps, ReadsThemEarlier, CountsTheWindow, ScalesTheGradient])
def test_a_class_that_knows_of_the_window_is_left(cls):
    assert is_as_released(lambda: (models.llama("ForSequenceClassification"), cls, None))
    assert not is_as_released(lambda: (models.llama("ForSequenceClassification"), Hides, None))


def test_a_model_whose_gradients_are_hooked_is_left():
    def make():
        model, cls, parts = in_trainer(ce)
        model.score.weight.register_hook(lambda gradient: gradient / 4)
        return model, cls, parts

    assert is_as_released(make)


def test_the_line_that_the_run_names_undoes_it():
    model, cls, _ = in_trainer(ce)
    cls.loss_is_scaled_for_ga = True
    compatfix.apply(strict=True)
    step = step_of(model, cls, None)
    assert deviation(step, lambda *args: 4 * ce(*args), step.batches) is None


@pytest.mark.on(transformers=("4.49.0",))
@pytest.mark.parametrize("place", [in_trainer, in_function, in_model])
def test_on_two_ranks(place):
    def run():
        step = step_of(*place(MEANS["distillation"]), **averaging(True))
        return deviation(step, MEANS["distillation"], sum(ranks.from_both(step.batches), []))

    compatfix.apply(strict=True)
    assert ranks.on_two_ranks(run) is None
