"""The newest release, with an open fault of the step mended as a later release or a fork might. It stays right."""

import inspect
import sys
import textwrap
from functools import partial

import pytest
import transformers

import compatfix
from compatfix.probes.kit import data, models, ranks, training
from compatfix.probes.kit.training import next_token, same_position

from ..distributed.test_ranks import averaging

pytestmark = pytest.mark.on(transformers=("5.27.1",))
RAGGED, COUNT = data.tokens(8, ragged=True), 'kwargs.get("num_items_in_batch")'
COMPILED = {"torch_compile": True, "torch_compile_backend": "aot_eager"}
accumulated = partial(training.against_one_batch, gradient_accumulation_steps=4)


def mend(owner, name, old, new):
    """Change one piece of an installed function, within this process."""
    function = inspect.unwrap(getattr(owner, name))
    text = textwrap.dedent(inspect.getsource(function))
    assert text.count(old) == 1
    space, made = vars(sys.modules[function.__module__]), {}
    space["fixed_cross_entropy"] = transformers.loss.loss_utils.fixed_cross_entropy
    exec(compile(text[text.index("def ") :].replace(old, new), space["__file__"], "exec"), space, made)
    function.__code__ = made[name].__code__.replace(co_freevars=function.__code__.co_freevars)


FLAT = "prediction_scores.view(-1, self.config.vocab_size), labels.view(-1)"
MASKED = {
    "the shared loss": "self.loss_function(prediction_scores, labels, self.config.vocab_size, **kwargs)",
    "the shared helper": f"fixed_cross_entropy({FLAT}, **kwargs)",
    "by hand": f"CrossEntropyLoss(reduction='sum')({FLAT}) / ({COUNT} or labels.ne(-100).sum())",
    "by a share": f"loss_fct({FLAT}) * (labels.ne(-100).sum() / ({COUNT} or labels.ne(-100).sum()))",
}


@pytest.mark.parametrize("how", MASKED)
@pytest.mark.parametrize("options", [{}, COMPILED], ids=["eager", "compiled"])
def test_a_models_loss_is_not_corrected_twice(how, options):
    if options and how in ("by hand", "by a share"):
        options = {**options, "torch_compile_backend": "eager"}  # these branch on a tensor's value
    mend(transformers.BertForMaskedLM, "forward", f"loss_fct({FLAT})", MASKED[how])
    compatfix.apply(strict=True)
    assert accumulated(models.bert("ForMaskedLM"), RAGGED, same_position, **options) is None
    assert "gradient-accumulation" not in "".join(compatfix.status().changes)


def test_its_eval_loss_on_two_ranks_is_not_corrected_twice():
    def ratio():
        model = models.bert("ForMaskedLM")
        trainer = training.trainer_for(model, None, per_device_eval_batch_size=4, **averaging(True))
        return trainer.evaluate(RAGGED)["eval_loss"] / same_position(model, data.collate(RAGGED)).item()

    mend(transformers.BertForMaskedLM, "forward", f"loss_fct({FLAT})", MASKED["the shared helper"])
    compatfix.apply(strict=True)
    assert ranks.on_two_ranks(ratio) == pytest.approx(1, rel=1e-4)


def test_a_routers_loss_is_not_corrected_twice():
    share = f"(labels[..., 1:].ne(-100).sum() / {COUNT} if {COUNT} else 1)"
    mend(transformers.MixtralForCausalLM, "forward", "aux_loss.to(loss.device)", f"aux_loss * {share}")
    compatfix.apply(strict=True)
    make, rows = partial(models.mixtral, output_router_logits=True, router_aux_loss_coef=1.0), data.tokens(8)
    (step,), twin = training.record(make(), rows, gradient_accumulation_steps=4, max_steps=1), make()
    loss = sum(twin(**data.collate([rows[number] for number in batch])).loss for batch in step.batches) / 4
    assert training.deviation(step, twin, loss) is None


def test_a_trainer_that_divides_a_mean_itself_is_left_and_that_is_said(said):
    last = "return (loss, outputs) if return_outputs else loss"
    mend(transformers.Trainer, "compute_loss", last, f"loss = loss / self.args.gradient_accumulation_steps; {last}")
    compatfix.apply(strict=True)
    assert accumulated(models.bert("ForSequenceClassification"), data.classes(8), same_position) is None
    assert said("in a way that compatfix has not seen")


def test_a_model_that_opts_out_and_a_count_that_is_right_already():
    transformers.BertForSequenceClassification.accepts_loss_kwargs = False
    mend(transformers.Trainer, "_get_num_items_in_batch", "if self._loss_shifts_labels", "if True")
    compatfix.apply(strict=True)
    assert accumulated(models.bert("ForSequenceClassification"), data.classes(8), same_position) is None
    assert accumulated(models.gpt2(), RAGGED, next_token) is None
    assert not compatfix.status().changes
