"""check(trainer)."""

import random
from functools import partial

import numpy
import pytest
import torch
import transformers

import compatfix
from compatfix.probes.kit import data, models, training
from compatfix.probes.kit.training import next_token, same_position

from ..steps.test_ownership import mean, uncounted

pytestmark = pytest.mark.on(transformers=("4.38.0",))
newest = pytest.mark.on(transformers=("5.19.0",))
trainer_for = partial(training.trainer_for, gradient_accumulation_steps=4, max_steps=2)
NOISY = partial(models.bert, hidden_dropout_prob=0.5, attention_probs_dropout_prob=0.5)


def masking(rows):
    batch = data.collate(rows)
    batch["labels"][torch.rand(batch["labels"].shape) < 0.5] = -100
    return batch


@pytest.mark.parametrize(
    "options", [{}, {"gradient_checkpointing": True}, {"bf16": True}, {"gradient_accumulation_steps": 1}], ids=str
)
def test_dropout_and_a_random_collator_raise_no_false_alarm(options):
    compatfix.apply()
    verdict = compatfix.check(
        trainer_for(NOISY("ForMaskedLM"), data.tokens(8), parts={"data_collator": masking}, **options)
    )
    assert verdict.ok, verdict
    assert "right" not in str(verdict) and not verdict.unmended


@newest
def test_without_apply_a_causal_model_is_consistent_and_the_known_faults_are_listed():
    verdict = compatfix.check(trainer_for(models.llama(), data.tokens(8, ragged=True)))
    assert verdict.ok and "resume-weights" in str(verdict)
    assert compatfix.status().ids("applied") == []


@newest
def test_a_classifiers_factor_is_named_with_the_line_that_mends_it():
    trainer = trainer_for(NOISY("ForSequenceClassification"), data.classes(8))
    verdict = compatfix.check(trainer)
    assert (verdict.outcome, verdict.gradient_factor) == ("off by a factor", pytest.approx(4, rel=1e-3))
    assert "gradient x4," in str(verdict) and "compatfix.apply()" in verdict.advice
    compatfix.apply()
    assert compatfix.check(trainer).ok


@pytest.mark.on(transformers=("4.46.0",))
def test_the_advice_settles_a_mean_that_is_taken_by_hand():
    compatfix.apply()
    by_hand = uncounted(
        lambda _, model, inputs, count: next_token(model, inputs, reduction="sum") / inputs["labels"].numel()
    )
    trainer = trainer_for(models.llama(), data.tokens(8), by_hand)
    trainer.train()
    verdict = compatfix.check(trainer)
    assert (verdict.outcome, verdict.loss_factor) == ("off by a factor", pytest.approx(4, rel=1e-3))
    assert verdict.unmended[0] == "gradient-accumulation"
    exec(verdict.advice.partition("with: ")[2])
    verdict = compatfix.check(trainer)
    assert verdict.ok and not verdict.unmended


def test_it_answers_when_the_loss_scaler_skips_the_first_steps():
    class Overflows(transformers.Trainer):
        def create_accelerator_and_postprocess(self):
            super().create_accelerator_and_postprocess()
            self.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-40)

    compatfix.apply()
    model = models.llama()
    model.lm_head.register_forward_hook(lambda module, inputs, output: output * 1000)
    assert compatfix.check(trainer_for(model, data.tokens(8), Overflows)).ok


def test_a_mean_of_means_is_off_in_direction_until_its_shift_is_declared():
    compatfix.apply()
    trainer = trainer_for(models.llama(), data.tokens(8, ragged=True), uncounted(mean, loss_is_scaled_for_ga=False))
    verdict = compatfix.check(trainer)
    assert verdict.outcome == "off in direction"
    exec(verdict.advice.partition("with: ")[2])
    assert trainer.loss_shifts_labels is True
    assert compatfix.check(trainer).outcome == "consistent under accumulation"


def class_weighted(self, model, inputs, count):
    return same_position(model, inputs, weight=torch.tensor([1.0, 5.0, 25.0]))


@newest
def test_what_the_advice_mends_is_told_apart_from_what_is_inherent():
    trainer = trainer_for(models.llama("ForSequenceClassification"), data.classes(8), uncounted(class_weighted))
    first = compatfix.check(trainer)
    assert (first.outcome, first.scale_factor) == ("off by a factor", pytest.approx(4, rel=1e-3))
    assert abs(first.remaining_factor - 1) > 0.01 and "inherent" in first.detail
    exec(first.advice.partition("with: ")[2])
    second = compatfix.check(trainer)
    trainer.loss_is_scaled_for_ga = None
    assert compatfix.check(trainer).outcome == second.outcome  # it is taken for a mean without the declaration too
    assert second.ok and "inherent" in second.outcome
    assert (second.scale_factor, second.gradient_factor) == pytest.approx((1, first.remaining_factor), rel=1e-3)


def test_a_stale_optimizer_is_reported_by_the_check_and_by_the_run_after_it():
    model = models.llama()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model.lm_head = torch.nn.Linear(16, data.WORDS)
    compatfix.apply()
    trainer = trainer_for(model, data.tokens(8), parts={"optimizers": (optimizer, None)})
    checked = compatfix.check(trainer).warnings
    trainer.train()
    assert [one.partition(":")[0] for one in (*checked, *compatfix.status().warnings)] == ["stale-optimizer"] * 2


def test_layers_without_a_gradient_are_reported():
    model = models.llama()
    model.model.layers[0].mlp.down_proj.register_forward_hook(lambda module, inputs, output: output.detach())
    model.model.norm.register_forward_hook(lambda module, inputs, output: output.detach())
    compatfix.apply()
    verdict = compatfix.check(trainer_for(model, data.tokens(8)))
    assert (verdict.ok, verdict.outcome) == (False, "breaks an invariant")
    assert "no gradient" in verdict.warnings[0] and "embed_tokens" in str(verdict)
    outcomes = {name: rest for name, *rest in verdict.checks}
    assert (outcomes["missing-gradient"][0], outcomes["labels-shifted"]) == ("failed", ["passed", ""])
    assert outcomes["no-end-token"] == ["not run", "neither the trainer nor its collator has a tokenizer"]


@newest
@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (lambda *args: mean(*args) / 4, "divided by 4"),
        (lambda *args: mean(*args) * (1 + torch.rand(())), "random"),
        (lambda *args: {}["missing"], "KeyError"),
    ],
)
def test_it_says_why_it_cannot_tell(loss, reason):
    verdict = compatfix.check(trainer_for(models.llama(), data.tokens(8), uncounted(loss)))
    assert (verdict.ok, verdict.outcome) == (False, "cannot tell")
    assert reason in verdict.detail


def test_a_samplers_own_generator_does_not_move():
    generator = torch.Generator().manual_seed(1)

    class Samples(transformers.Trainer):
        def _get_train_sampler(self, *args):
            return torch.utils.data.WeightedRandomSampler([1.0] * 8, 8, generator=generator)

    compatfix.apply()
    before = generator.get_state()
    assert compatfix.check(trainer_for(models.llama(), data.tokens(8), Samples)).ok
    assert torch.equal(generator.get_state(), before)


def test_a_stream_that_can_be_read_once_is_not_used_up():
    stream = data.Stream(row for row in data.tokens(8))
    assert compatfix.check(trainer_for(models.llama(), stream)).outcome == "cannot tell"
    assert len(list(stream)) == 8


@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize("options", [{}, {"gradient_checkpointing": True, "bf16": True}], ids=str)
def test_training_after_it_equals_training_without_it(patched, options, tmp_path):
    def run(folder, checked):
        events, sizes = [], []

        class Events(transformers.TrainerCallback):
            def __getattribute__(self, name):
                return (
                    (lambda *args, **kwargs: events.append(name))
                    if name.startswith("on_")
                    else object.__getattribute__(self, name)
                )

        model = NOISY("ForMaskedLM")
        model.register_buffer("calls", torch.zeros(()))

        def count(module, args, kwargs):
            module.calls += 1
            sizes.append(len(kwargs["input_ids"]))

        model.register_forward_pre_hook(count, with_kwargs=True)
        parts = {"callbacks": [Events()], "data_collator": masking}
        trainer = trainer_for(model, data.tokens(16), parts=parts, output_dir=str(folder), **options)
        for _ in range(2):
            if checked:
                assert compatfix.check(trainer).outcome != "cannot tell"
            trainer.train()
        assert max(sizes) <= 4
        history = [entry.get("loss") for entry in trainer.state.log_history]
        weights = torch.cat([one.flatten().float() for one in model.state_dict().values()]).tolist()
        return weights, history, events, random.random(), numpy.random.rand(), [file.name for file in folder.glob("*")]

    if patched:
        compatfix.apply()
    assert run(tmp_path / "checked", True) == run(tmp_path / "plain", False)
