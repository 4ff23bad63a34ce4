"""Generated losses of a user's own. Undeclared, each gets stock's gradient times one factor, or stock's itself."""

from typing import NamedTuple

import pytest
import torch
import transformers
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

import compatfix
from compatfix.core.versions import Span
from compatfix.probes.kit import data, models, ranks, training

from ..conftest import STACK
from ..distributed.test_ranks import averaging

pytestmark = pytest.mark.on(transformers=("4.38.0",))
COUNT = "num_items_in_batch"
HAS_COUNT = Span("4.46.0").covers(STACK["transformers"])
# These releases divide no loss, so a sum or a loss that is divided by hand is right there only by accident.
DIVIDES_NOTHING = Span("4.46.0", "4.48.1").covers(STACK["transformers"])
IN_TRAINER = ["override", "override with **kwargs", "around upstream's"]
IN_MODEL = ["forward", "forward with **kwargs", "subclass of Llama"]
BY_HAND = {
    "a quotient": lambda loss, steps: loss / steps,
    "a product": lambda loss, steps: (1 / steps) * loss,
    "in place": lambda loss, steps: loss.clone().div_(steps),
    "by a tensor": lambda loss, steps: loss / torch.tensor(float(steps)),
    "by a tensor of one row": lambda loss, steps: (loss * torch.full((1,), 1 / steps)).sum(),
    "by two roots": lambda loss, steps: loss / steps**0.5 / steps**0.5,
    "by a multiple": lambda loss, steps: 3 * loss / (3 * steps),
    "as a mean among zeros": lambda loss, steps: torch.stack([loss, *torch.zeros(steps - 1)]).mean(),
    "as a difference": lambda loss, steps: loss - loss * (1 - 1 / steps),
    "in other precision": lambda loss, steps: (loss.double() / steps).float().mean(),
}


class Case(NamedTuple):
    place: str
    reduction: str
    division: str  # if it is by hand
    extra: float  # the weight of a second term
    masks: bool  # the labels, in place
    branches: bool  # on the data
    rows: int
    steps: int
    averaged: bool

    def loss(self, logits, input_ids, labels, count):
        if self.masks:
            labels[:, :2] = -100
        shifts = not self.branches or bool(input_ids.sum() % 2)
        scored = (logits[:, :-1], labels[:, 1:]) if shifts else (logits, labels)
        reduction = "sum" if self.reduction in ("sum", "counted") else "mean"
        loss = cross_entropy(scored[0].flatten(0, 1), scored[1].flatten(), reduction=reduction)
        loss = loss + self.extra * logits.square().mean() if self.extra else loss
        if self.reduction == "by hand":
            return BY_HAND[self.division](loss, self.steps)
        return loss / (count or 1) if self.reduction == "counted" else loss


cases = st.builds(
    Case,
    place=st.sampled_from(IN_TRAINER + IN_MODEL),
    reduction=st.sampled_from(["mean", "sum", "by hand", "by hand", *["counted"] * HAS_COUNT]),
    division=st.sampled_from(list(BY_HAND)),
    extra=st.sampled_from([0, 0.1, 1000]),
    masks=st.booleans(),
    branches=st.booleans(),
    rows=st.integers(5, 15),
    steps=st.integers(2, 4),
    averaged=st.booleans(),
)


def code_of(case, note):
    """A model, and a class of Trainer. `note` is given each loss as the user's code returns it."""

    def loss(*args):
        return note(case.loss(*args))

    class Uncounted(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return loss(model(inputs["input_ids"]).logits, inputs["input_ids"], inputs["labels"], None)

    class Counted(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return loss(model(inputs["input_ids"]).logits, inputs["input_ids"], inputs["labels"], num_items_in_batch)

    class WithKeywords(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
            return loss(model(inputs["input_ids"]).logits, inputs["input_ids"], inputs["labels"], kwargs.get(COUNT))

    class Around(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
            labels = inputs.pop("labels")
            _, outputs = super().compute_loss(model, {**inputs, "labels": labels.clone()}, return_outputs=True)
            return loss(outputs.logits, inputs["input_ids"], labels, kwargs.get(COUNT))

    class Plain(torch.nn.Embedding):
        def forward(self, input_ids, labels):
            return {"loss": loss(torch.nn.Embedding.forward(self, input_ids), input_ids, labels, None)}

    class Keywords(torch.nn.Embedding):
        def forward(self, input_ids, labels, **kwargs):
            return {"loss": loss(torch.nn.Embedding.forward(self, input_ids), input_ids, labels, kwargs.get(COUNT))}

    class Llama(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels, **kwargs):
            return {"loss": loss(super().forward(input_ids).logits, input_ids, labels, kwargs.get(COUNT))}

    if case.place in IN_TRAINER:
        named = Counted if case.reduction == "counted" else Uncounted
        return models.llama(), (named, WithKeywords, Around)[IN_TRAINER.index(case.place)]
    config = models.llama().config
    cls = (Plain, Keywords, Llama)[IN_MODEL.index(case.place)]
    return cls(config) if cls is Llama else cls(data.WORDS, data.WORDS), None


def steps_of(case, world):
    """Each step, and what the user's code meant it to be."""
    meant = []

    def note(loss):
        meant.append(torch.autograd.grad(loss, list(model.parameters()), retain_graph=True))
        return loss

    model, cls = code_of(case, note)
    options = {"gradient_accumulation_steps": case.steps, "num_train_epochs": 1, **averaging(case.averaged)}
    for step in training.record(model, data.tokens(case.rows * world, ragged=True), cls, **options):
        total = sum(torch.cat([one.flatten() for one in meant.pop(0)]) for _ in step.batches)
        if world > 1:
            shares_count = case.reduction == "counted" and case.place != "forward" and averaging(True) and case.averaged
            total = sum(ranks.from_both(total)) / (1 if shares_count else world)
        yield step, total / len(step.batches) if case.reduction == "mean" else total


def same(one, other):
    return bool((one - other).norm() <= 1e-4 * other.norm())


def hold_against_stock(case, world):
    compatfix.revert()
    compatfix.apply(only=["accumulation-window", "ddp-last-batch-sync"])  # so that both runs take the same windows
    stock = list(steps_of(case, world))
    compatfix.apply(strict=True)
    patched = list(steps_of(case, world))
    assert [step.batches for step, _ in stock] == [step.batches for step, _ in patched] != []
    factors = {}
    for (before, meant), (after, _) in zip(stock, patched):
        factor = float(after.gradient.norm() / before.gradient.norm())
        assert same(after.gradient, before.gradient * factor)
        assert factors.setdefault(len(after.batches), factor) == pytest.approx(factor, rel=1e-4)
        possible = [case.steps**power / divisor for power in (0, 1, 2) for divisor in (1, len(after.batches))]
        assert any(factor == pytest.approx(one * ranks, rel=1e-4) for one in possible for ranks in (1, 1 / world))
        by_accident = DIVIDES_NOTHING and case.reduction != "mean" and case.place == "forward"
        if same(before.gradient, meant) and not by_accident:
            assert factor == pytest.approx(1, rel=1e-4)


@settings(max_examples=80, phases=[Phase.generate])
@given(cases)
def test_on_one_rank(case):
    hold_against_stock(case, 1)


@settings(max_examples=2, phases=[Phase.generate])
@given(st.lists(cases, min_size=8, max_size=8, unique=True))
def test_on_two_ranks(several):
    ranks.on_two_ranks(lambda: [hold_against_stock(case, 2) for case in several])
