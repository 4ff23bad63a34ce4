"""Whose loss it is decides what is done with it."""

import copy
import os
import pickle
from functools import partial

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy
from transformers import Trainer

import compatfix
from compatfix.probes.kit import data, models, training
from compatfix.probes.kit.training import next_token, same_position

pytestmark = pytest.mark.on(transformers=("4.38.0",))
with_counts = pytest.mark.on(transformers=("4.46.0",))
EVEN, RAGGED = data.tokens(8, prompt=1), data.tokens(8, ragged=True)
accumulated = partial(training.against_one_batch, gradient_accumulation_steps=4)


def overriding(loss, **attributes):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return loss(self, model, inputs, num_items_in_batch)

    return type("Mine", (Trainer,), {"compute_loss": compute_loss, **attributes})


def uncounted(loss, **attributes):
    """An override that takes the count, and does not read it."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return loss(self, model, inputs, None)

    return type("Mine", (Trainer,), {"compute_loss": compute_loss, **attributes})


def mean(self, model, inputs, count):
    return next_token(model, inputs)


def counted(self, model, inputs, count):
    return next_token(model, inputs, reduction="sum") / count


def halved_in_place(self, model, inputs, count):
    loss = Trainer.compute_loss(self, model, inputs)
    loss /= 4
    return loss


class Bag(torch.nn.Embedding):
    def __init__(self, divisor=1):
        torch.manual_seed(0)
        super().__init__(data.WORDS, data.WORDS)
        self.divisor = divisor

    def forward(self, input_ids, labels, **kwargs):
        logits = super().forward(input_ids)
        return {"loss": cross_entropy(logits.flatten(0, 1), labels.flatten()) / self.divisor, "logits": logits}


AMBIGUOUS = {
    "a sum over its size": (models.llama, uncounted(lambda _, *args: next_token(*args[:2], reduction="sum") / 18)),
    "divided by hand": (models.llama, uncounted(lambda *args: mean(*args) / 4)),
    "upstream's, divided in place": (models.llama, uncounted(halved_in_place)),
    "a forward that divides": (partial(Bag, 4), None),
}


@pytest.mark.parametrize("case", AMBIGUOUS)
def test_an_ambiguous_loss_is_left_exactly_as_released(case, said):
    make, cls = AMBIGUOUS[case]
    run = partial(
        training.record, rows=data.tokens(16, ragged=True), cls=cls, gradient_accumulation_steps=4, max_steps=2
    )
    stock = run(make())
    compatfix.apply()
    for before, after in zip(stock, run(make())):
        assert torch.equal(before.gradient, after.gradient) and before.loss == after.loss
    assert len(said("trainer.loss_is_scaled_for_ga = False")) == models.has_shared_losses()


def opts_out_in_init(self, *args, **kwargs):
    Trainer.__init__(self, *args, **kwargs)
    self.model_accepts_loss_kwargs = False


DECLARED = {
    "not scaled": overriding(mean, loss_is_scaled_for_ga=False),
    "opted out in __init__": overriding(mean, __init__=opts_out_in_init),
    "opted out in the class": overriding(mean, model_accepts_loss_kwargs=False),
}


@pytest.mark.parametrize("case", DECLARED)
@pytest.mark.parametrize("make", [models.llama, partial(models.bert, "ForMaskedLM")], ids=["llama", "bert"])
def test_a_declared_mean_is_averaged(case, make, said):
    compatfix.apply()
    rows = (
        EVEN[:7] if case == "not scaled" else EVEN
    )  # opting out declares no more than a mean, so rows are not counted
    assert accumulated(make(), rows, next_token, cls=DECLARED[case]) is None
    assert not said("cannot tell")


@pytest.mark.parametrize("shifts", [True, False])
@pytest.mark.parametrize("by_variable", [False, True])
def test_a_declared_mean_with_a_declared_shift_is_weighted_by_its_labels(shifts, by_variable):
    objective = next_token if shifts else same_position
    declared = {"loss_is_scaled_for_ga": False, "loss_shifts_labels": shifts}
    if by_variable:
        os.environ.update(COMPATFIX_LOSS="Mean", COMPATFIX_SHIFTS_LABELS=str(shifts))
    cls = uncounted(lambda self, model, inputs, _: objective(model, inputs), **({} if by_variable else declared))
    compatfix.apply()
    assert accumulated(models.llama(), RAGGED, objective, cls=cls) is None


def test_a_loss_declared_as_scaled_is_used_as_it_is():
    class Scaled(Trainer):
        loss_is_scaled_for_ga = True

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return next_token(model, inputs) / 4

    compatfix.apply()
    assert accumulated(models.bert("ForMaskedLM"), EVEN, next_token, cls=Scaled) is None


def test_a_model_can_opt_out():
    compatfix.apply()
    model = Bag()
    model.accepts_loss_kwargs = False
    assert accumulated(model, EVEN, same_position) is None
    model.loss_shifts_labels = False
    assert accumulated(model, RAGGED, same_position) is None


@pytest.mark.parametrize("case", ["llama", "bert"])
def test_upstreams_loss_handed_back_untouched_is_mended(case):
    class PassesOn(Trainer):
        def training_step(self, *args, **kwargs):
            return super().training_step(*args, **kwargs)

        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs)

    compatfix.apply()
    make, objective = (
        (models.llama, next_token) if case == "llama" else (partial(models.bert, "ForMaskedLM"), same_position)
    )
    calls_the_model = overriding(lambda self, model, inputs, count: model(**inputs).loss)
    for cls in (PassesOn, calls_the_model):
        assert accumulated(make(), RAGGED, objective, cls=cls) is None


@with_counts
def test_an_override_that_changes_upstreams_loss_gets_the_right_count_once_it_declares_the_shift():
    compatfix.apply()
    doubled = overriding(lambda self, model, inputs, n: 2 * Trainer.compute_loss(self, model, inputs, False, n))
    run = partial(accumulated, objective=lambda *args: 2 * next_token(*args), cls=doubled)
    assert run(models.llama(), data.tokens(8, ragged=True, prompt=1)) is None
    doubled.loss_shifts_labels = True
    assert run(models.llama(), RAGGED) is None


@with_counts
def test_a_loss_seen_to_be_divided_by_the_count_is_mended(said):
    compatfix.apply()
    assert (
        accumulated(models.llama(), data.tokens(8, ragged=True, prompt=1), next_token, cls=overriding(counted)) is None
    )
    assert not said("cannot tell")


@with_counts
@pytest.mark.parametrize("shifts", [True, False])
def test_a_users_loss_keeps_the_stock_count_until_it_declares(shifts, said):
    counts = []

    def loss(outputs, labels, num_items_in_batch):
        counts.append(int(num_items_in_batch))
        logits, labels = (outputs.logits[:, :-1], labels[:, 1:]) if shifts else (outputs.logits, labels)
        return cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum") / num_items_in_batch

    run = partial(accumulated, rows=RAGGED, objective=next_token if shifts else same_position)
    compatfix.apply(exclude=["shifted-token-count"])
    run(models.llama(), parts={"compute_loss_func": loss})
    compatfix.apply()
    run(models.llama(), parts={"compute_loss_func": loss})
    assert len(set(counts)) == 1
    assert len(said("loss_shifts_labels")) == 1
    loss.loss_shifts_labels = shifts
    assert run(models.llama(), parts={"compute_loss_func": loss}) is None


@with_counts
def test_a_subclasss_own_count_is_not_replaced():
    class Counts(Trainer):
        loss_shifts_labels = True

        def get_batch_samples(self, *args):
            return super().get_batch_samples(*args)[0], torch.tensor(1000)

    compatfix.apply()
    over_1000 = lambda *args: next_token(*args, reduction="sum") / 1000  # noqa: E731
    assert accumulated(models.llama(), RAGGED, over_1000, cls=Counts) is None


@with_counts
def test_a_loss_function_that_a_subclass_defines_is_not_taken_for_upstreams():
    class Own(transformers.LlamaForCausalLM):
        def loss_function(self, logits, labels, vocab_size, num_items_in_batch=None):
            total = cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum")
            return total / (num_items_in_batch or 1)

    compatfix.apply()
    assert accumulated(Own(models.llama().config), data.tokens(8, ragged=True, prompt=1), next_token) is None


class Custom(Bag):
    """A user's model without **kwargs, whose loss is a function of its logits and labels."""

    def __init__(self, loss):
        super().__init__()
        self.loss = loss

    def forward(self, input_ids, labels):
        logits = torch.nn.Embedding.forward(self, input_ids)
        return {"loss": self.loss(logits, labels), "logits": logits}


def own(model, batch):
    return model(**batch)["loss"]


WEIGHTS = torch.arange(1.0, 4)
ODD_LABELS = {
    "from 1": (lambda ids: torch.tensor(3), lambda out, y: cross_entropy(out[:, 0, :3], y - 1, weight=WEIGHTS)),
    "two columns": (lambda ids: torch.tensor([ids[1], -100]), lambda out, y: cross_entropy(out[:, 0], y[:, 0])),
    "another ignored index": (
        lambda ids: ids.masked_fill(ids > ids[0] * 4, 255),
        lambda out, y: cross_entropy(out.flatten(0, 1), y.flatten(), ignore_index=255),
    ),
}


@pytest.mark.parametrize("case", ODD_LABELS)
def test_a_users_model_without_kwargs_gets_equal_weights_whatever_its_labels(case):
    compatfix.apply()
    label, loss = ODD_LABELS[case]
    rows = [{**row, "labels": label(row["input_ids"])} for row in EVEN]
    (step,) = training.record(Custom(loss), rows, gradient_accumulation_steps=4, max_steps=1)
    twin = Custom(loss)
    mean_of_means = sum(own(twin, data.collate([rows[number] for number in batch])) for batch in step.batches) / 4
    assert training.deviation(step, twin, mean_of_means) is None


@pytest.mark.on(transformers=("4.48.1", "5.2.0"))
def test_a_model_that_asks_for_the_count_by_name_is_not_taken_for_a_mean():
    class Asks(Bag):
        accepts_loss_kwargs = True

        def forward(self, input_ids, labels, num_items_in_batch=None):
            logits = torch.nn.Embedding.forward(self, input_ids)
            each = cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
            return {"loss": (each / (num_items_in_batch or 1)).sum(), "logits": logits}

    compatfix.apply()
    assert accumulated(Asks(), RAGGED, same_position) is None


def test_batches_whose_parts_disagree_on_the_rows_weigh_equally():
    from compatfix.training.runs.batches import rows_in

    assert rows_in({"nodes": torch.ones(9, 2), "labels": torch.ones(3)}) is None
    assert rows_in({"pixel_values": torch.ones(1, 2), "labels": [torch.ones(5)]}) == 1
    assert rows_in({"pixel_values": torch.ones(70, 2), "input_ids": torch.ones(3, 5)}) == 3


def test_an_override_can_copy_and_pickle_the_model():
    def copying(self, model, inputs, count):
        loss = model(**inputs).loss
        assert not copy.deepcopy(model)._forward_hooks and not pickle.loads(pickle.dumps(model))._forward_hooks
        return loss

    compatfix.apply()
    assert accumulated(models.llama(), RAGGED, next_token, cls=overriding(copying)) is None


def test_an_override_can_skip_a_windows_last_batch():
    class Skips(Trainer):
        def training_step(self, model, inputs, *args):
            return super().training_step(model, inputs, *args) if (inputs["labels"] >= 0).any() else torch.zeros(())

        def _get_train_sampler(self, *args):
            return range(8)

    compatfix.apply()
    rows = RAGGED[:6] + data.tokens(8, prompt=data.WIDTH)[6:]
    assert accumulated(models.llama(), rows, next_token, cls=Skips) is None


def test_a_wrapper_that_is_put_on_during_the_run_is_not_bypassed():
    class Doubles(Trainer):
        def get_train_dataloader(self):
            inner = self.compute_loss
            self.compute_loss = lambda *args, **kwargs: 2 * inner(*args, **kwargs)
            return super().get_train_dataloader()

    compatfix.apply()
    doubled = lambda *args: 2 * next_token(*args)  # noqa: E731
    assert training.against_one_batch(models.llama(), EVEN, doubled, cls=Doubles) is None


def test_a_loss_that_a_forward_hook_changes_is_the_users_and_one_that_it_only_reads_is_not():
    def hooked(hook):
        model = models.bert("ForMaskedLM")
        model.register_forward_hook(hook)
        return model

    def gradient():
        model = hooked(lambda module, args, output: type(output)(loss=output.loss / 4, logits=output.logits))
        return training.record(model, RAGGED, gradient_accumulation_steps=4, max_steps=1)[0].gradient

    stock = gradient()
    compatfix.apply()
    patched = gradient()
    assert torch.allclose(patched / patched.norm(), stock / stock.norm(), atol=1e-6)
    assert torch.equal(patched, stock) or "left unchanged" not in compatfix.status().plan
    assert accumulated(hooked(lambda *args: None), RAGGED, same_position) is None


def test_batches_need_not_be_dicts():
    class OnTuples(Trainer):
        loss_is_scaled_for_ga = False

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return next_token(model, dict(zip(("input_ids", "labels"), inputs)))

        def floating_point_ops(self, inputs):
            return 0

    compatfix.apply()
    parts = {"data_collator": lambda rows: tuple(data.collate(rows).values())}
    trainer = training.trainer_for(
        models.llama(), EVEN[:7], OnTuples, parts, gradient_accumulation_steps=4, max_steps=1
    )
    wanted = next_token(trainer.model, data.collate(EVEN[:7])).item()
    assert trainer.train().training_loss == pytest.approx(wanted, rel=1e-5)


def test_a_summed_ctc_loss_is_not_taken_for_a_mean():
    sizes = {"conv_dim": [8], "conv_stride": [5], "conv_kernel": [5], "num_conv_pos_embedding_groups": 2}
    config = transformers.Wav2Vec2Config(**models.LAYERS, **sizes, mask_time_prob=0.0, ctc_loss_reduction="sum")
    rows = [{"input_values": torch.randn(100), "labels": torch.tensor([1, 2, 3])} for _ in range(8)]

    def loss():
        model = models.build("Wav2Vec2ForCTC", config)
        return training.trainer_for(model, rows, gradient_accumulation_steps=4, max_steps=1).train().training_loss

    stock = loss()
    compatfix.apply()
    assert loss() == stock


@pytest.mark.parametrize("device", ["cpu", "cpu:0"])  # a tensor's device is not equal to the second, as on MPS
def test_a_hidden_nan_is_warned_of_once_and_a_finite_loss_never(device, said):
    compatfix.apply()
    setup = transformers.TrainingArguments.device.fget
    transformers.TrainingArguments.device = property(lambda arguments: setup(arguments) and torch.device(device))
    model = models.llama()
    training.record(model, EVEN, max_steps=2)
    assert not said("NaN")
    calls = iter(range(9))
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * (torch.inf if next(calls) else 1))
    training.record(model, EVEN, max_steps=3)
    assert len(said("NaN")) == 1
