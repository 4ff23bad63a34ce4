"""One optimizer step has the gradient of the mean loss over its window, and logs that loss."""

import math
from functools import partial

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import compatfix
from compatfix.probes.kit import data, models, training
from compatfix.probes.kit.training import against_one_batch, next_token, same_position

pytestmark = pytest.mark.on(transformers=("4.38.0",))
RAGGED = data.tokens(8, ragged=True)
accumulated = partial(against_one_batch, gradient_accumulation_steps=4)


def own_loss(model, batch):
    return model(**batch)["loss"]


def bart(head):
    sizes = {f"{side}_{part}": n for side in ("encoder", "decoder") for part, n in [("layers", 1), ("ffn_dim", 16)]}
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    return models.build(
        f"Bart{head}", transformers.BartConfig(vocab_size=data.WORDS, d_model=16, dropout=0.0, **sizes, **heads)
    )


def labelled(make, rows=None):
    return [{**row, "labels": make(row["input_ids"])} for row in rows or data.tokens(7)]


SPANS = [
    {"input_ids": row["input_ids"], "start_positions": torch.tensor(1), "end_positions": torch.tensor(3)}
    for row in RAGGED[:7]
]
CASES = {
    "llama": (models.llama, RAGGED, next_token),
    "gpt2": (models.gpt2, RAGGED, next_token),
    "bert decoder": (partial(models.bert, "LMHeadModel", is_decoder=True), RAGGED, next_token),
    "masked": (partial(models.bert, "ForMaskedLM"), RAGGED, same_position),
    "seq2seq": (partial(bart, "ForConditionalGeneration"), RAGGED, same_position),
    "a ForCausalLM that does not shift": (partial(bart, "ForCausalLM"), RAGGED, same_position),
    "tokens": (partial(models.bert, "ForTokenClassification", num_labels=data.WORDS), RAGGED, same_position),
    "classes": (partial(models.llama, "ForSequenceClassification"), data.classes(7), same_position),
    "regression": (
        partial(models.llama, "ForSequenceClassification", num_labels=1),
        labelled(lambda ids: ids[1] / 9),
        own_loss,
    ),
    "multi-label": (
        partial(models.bert, "ForSequenceClassification"),
        labelled(lambda ids: ids[1:4] % 2 * 1.0),
        own_loss,
    ),
    "no labels key": (partial(models.bert, "ForQuestionAnswering", num_labels=2), SPANS, own_loss),
}


@pytest.mark.parametrize("case", CASES)
def test_upstreams_models(case, said):
    compatfix.apply()
    make, rows, objective = CASES[case]
    assert accumulated(make(), rows, objective) is None
    assert not said("cannot tell")


@pytest.mark.parametrize("case", ["llama", "masked", "classes"])
def test_label_smoothing(case):
    compatfix.apply()
    make, rows, objective = CASES[case]
    assert accumulated(make(), rows, partial(objective, label_smoothing=0.2), label_smoothing_factor=0.2) is None


@pytest.mark.parametrize("case", ["llama", "masked"])
def test_compiled_with_a_fused_graph_and_no_added_compilation(case):
    make, rows, objective = CASES[case]
    options = {"torch_compile": True, "torch_compile_backend": "aot_eager", "max_steps": 2}

    def graphs():
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        fault = accumulated(make(), data.tokens(16, ragged=True), objective, **options)
        return fault, torch._dynamo.utils.counters["stats"]["unique_graphs"]

    compatfix.apply(only=["loss-function-compile"])
    _, stock = graphs()
    compatfix.apply()
    fault, patched = graphs()
    assert fault is None
    assert patched <= stock + transformers.__version__.startswith(("4.47.0", "4.48.0"))  # they get the count back


def test_gradient_checkpointing():
    compatfix.apply()
    assert accumulated(models.llama(), RAGGED, next_token, gradient_checkpointing=True) is None


@pytest.mark.parametrize("case", ["llama", "masked"])
def test_clipping_and_a_loss_scaler_see_the_right_gradient(case):
    class Scaled(transformers.Trainer):
        def create_accelerator_and_postprocess(self):
            super().create_accelerator_and_postprocess()
            self.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024)
            self.accelerator.unscale_gradients = lambda *_: self.accelerator.scaler.unscale_(self.optimizer.optimizer)

    compatfix.apply()
    make, rows, objective = CASES[case]
    twin = make()
    objective(twin, data.collate(rows)).backward()
    whole = training.gradient_of(twin.parameters())
    for limit in (0.01, 100.0):
        (step,) = training.record(make(), rows, Scaled, gradient_accumulation_steps=4, max_steps=1, max_grad_norm=limit)
        assert torch.allclose(step.gradient, whole * min(1, limit / whole.norm()), rtol=1e-3, atol=1e-6)


def test_bf16():
    compatfix.apply()
    make, rows, objective = CASES["masked"]
    (step,) = training.record(make(), rows, gradient_accumulation_steps=4, max_steps=1, bf16=True)
    twin = make()
    assert training.deviation(step, twin, objective(twin, data.collate(rows)), tolerance=0.02) is None


@pytest.mark.parametrize("case", ["llama", "masked"])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_window_without_targets_has_no_gradient_and_no_nan(case, smoothing):
    compatfix.apply()
    rows = labelled(lambda ids: torch.full_like(ids, -100), data.tokens(8))
    options = {"logging_nan_inf_filter": False, "label_smoothing_factor": smoothing, "max_steps": 1}
    (step,) = training.record(CASES[case][0](), rows, gradient_accumulation_steps=4, **options)
    assert step.loss == 0
    assert not step.gradient.any()


@settings(max_examples=40)
@given(
    case=st.sampled_from(["llama", "gpt2", "masked"]),
    batch=st.integers(1, 3),
    steps=st.integers(1, 5),
    masks=st.lists(st.tuples(st.integers(0, 3), st.sampled_from([0, 0, 5, 7, 10])), min_size=1, max_size=20),
    stream=st.booleans(),
)
def test_any_sizes_and_masks(case, batch, steps, masks, stream):
    compatfix.apply()
    make, _, objective = CASES[case]
    rows = data.tokens(len(masks))
    for row, (start, end) in zip(rows, masks):
        row["labels"][:start] = row["labels"][end:] = -100
    length = {"max_steps": 4} if stream else {"num_train_epochs": 3}
    options = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": steps, **length}
    taken = training.record(make(), data.Stream(rows) if stream else rows, logging_nan_inf_filter=False, **options)
    twin, seen = make(), [row for step in taken for row in step.rows]
    assert len(set(seen[: len(rows)])) == len(seen[: len(rows)])
    for step in taken:
        assert len(step.batches) <= steps
        loss = objective(twin, data.collate([rows[number] for number in step.rows]))
        if math.isnan(loss.item()):
            assert step.loss == 0 and not step.gradient.any()
        else:
            assert training.deviation(step, twin, loss) is None


@pytest.mark.on(transformers=("4.50.0",))
def test_shift_labels_are_what_is_counted():
    compatfix.apply()
    rows = [{**row, "shift_labels": masked["labels"]} for row, masked in zip(data.tokens(8), RAGGED)]
    assert accumulated(models.llama(), rows, own_loss) is None


@pytest.mark.parametrize("case", ["llama", "gpt2"])
def test_eval_loss(case):
    compatfix.apply()
    model = CASES[case][0]()
    reported = training.trainer_for(model, None, per_device_eval_batch_size=8).evaluate(RAGGED)["eval_loss"]
    assert reported == pytest.approx(next_token(model, data.collate(RAGGED)).item(), rel=1e-5)


def test_each_batch_of_an_evaluation_is_mended_and_none_of_it_lasts_into_the_next():
    compatfix.apply(strict=True)
    trainer = training.trainer_for(models.bert("ForSequenceClassification"), None, per_device_eval_batch_size=4)
    trainer.evaluate(data.classes(8))
    other = training.trainer_for(model := models.llama(), None, per_device_eval_batch_size=4)
    vars(trainer).update(vars(other))
    wanted = sum(next_token(model, data.collate(RAGGED[start : start + 4])).item() for start in (0, 4)) / 2
    assert trainer.evaluate(RAGGED)["eval_loss"] == pytest.approx(wanted, rel=1e-5)


def test_an_evaluation_walks_the_model_no_more_often_for_more_batches():
    def walks(rows):
        model, calls = models.bert("ForSequenceClassification"), []
        stock = model.modules
        model.modules = lambda *args, **kwargs: calls.append(1) or stock(*args, **kwargs)
        training.trainer_for(model, None, per_device_eval_batch_size=2).evaluate(data.classes(rows))
        return len(calls)

    released = walks(16) - walks(4)
    compatfix.apply(strict=True)
    assert walks(16) - walks(4) <= released


def test_evaluating_between_steps_changes_nothing():
    compatfix.apply()
    options = {"evaluation_strategy": "steps", "eval_steps": 1, "parts": {"eval_dataset": RAGGED}, "max_steps": 2}
    assert accumulated(models.llama(), data.tokens(16, ragged=True), next_token, **options) is None


def test_a_routers_loss_is_averaged_over_the_window():
    compatfix.apply()
    make = partial(models.mixtral, output_router_logits=True, router_aux_loss_coef=1.0)
    rows, twin = data.tokens(8), make()
    (step,) = training.record(make(), rows, gradient_accumulation_steps=4, max_steps=1)
    loss = sum(own_loss(twin, data.collate([rows[number] for number in batch])) for batch in step.batches) / 4
    assert training.deviation(step, twin, loss) is None


def test_a_steady_step_reads_no_more_values_from_the_device_than_stock():
    from torch.utils._python_dispatch import TorchDispatchMode

    class Reads(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += function is torch.ops.aten._local_scalar_dense.default
            return function(*args, **(kwargs or {}))

    def reads_in(case, steps):
        trainer = training.trainer_for(CASES[case][0](), RAGGED, gradient_accumulation_steps=4, max_steps=steps)
        with Reads() as mode:
            trainer.train()
        return mode.count

    def reads(case):
        return reads_in(case, 7) - reads_in(case, 4)  # the plan and the watch read a few in the first steps

    stock = [reads(case) for case in ("llama", "masked")]
    compatfix.apply()
    assert [reads(case) for case in ("llama", "masked")] == stock


def test_excluding_any_one_fix_is_no_worse_than_stock():
    def errors():
        found = []
        for case in ("llama", "classes"):
            make, rows, objective = CASES[case]
            twin = make()
            objective(twin, data.collate(rows)).backward()
            wanted = training.gradient_of(twin.parameters())
            (step,) = training.record(make(), rows, gradient_accumulation_steps=4, max_steps=1)
            found.append(float((step.gradient - wanted).norm() / wanted.norm()))
        return found

    stock = errors()
    for fix in ("shifted-token-count", "gradient-accumulation", "accumulation-window", "settable-loss-function"):
        compatfix.revert()
        compatfix.apply(exclude=[fix])
        assert all(now <= before + 1e-4 for now, before in zip(errors(), stock)), fix
