"""An error of compatfix's own ends no run, and users' objects stay as they were."""

import gc
import importlib
import inspect
import pickle
import weakref
from functools import partial, wraps

import pytest
import torch
import transformers

import compatfix
from compatfix.probes.kit import data, models, ranks, training

from .distributed.test_ranks import averaging

pytestmark = pytest.mark.on(transformers=("4.38.0",))
ROWS = data.tokens(16, ragged=True)
PLACES = [
    "scaling.scaler:Owners",
    "runs.engines:of",
    "scaling.deciding:decide",
    "scaling.library_loss:read",
    "scaling.quirks:Quirks.scales",
    "scaling.observer:find",
]


def steps(cls=None, **options):
    options = {"gradient_accumulation_steps": 2, "max_steps": 2, **options}
    taken = training.record(models.bert("ForMaskedLM"), ROWS, cls, **options)
    return [(step.gradient.tolist(), step.loss) for step in taken]


def inject(place):
    module, _, path = place.partition(":")
    owner = importlib.import_module(f"compatfix.training.{module}")
    for name in path.split(".")[:-1]:
        owner = getattr(owner, name)
    setattr(owner, path.rpartition(".")[2], lambda *args, **kwargs: 1 / 0)


@pytest.mark.parametrize("place", PLACES)
def test_an_error_in_deciding_leaves_the_run_as_released(place, said):
    stock = steps()
    compatfix.apply(only=["gradient-accumulation"])
    assert steps() != stock
    inject(place)
    assert steps() == stock
    assert sum("gradient-accumulation" in one for one in said("ZeroDivisionError")) == 1
    assert compatfix.status()["gradient-accumulation"].state == "failed"
    compatfix.apply(only=["gradient-accumulation"], strict=True)
    with pytest.raises(compatfix.PatchError, match="ZeroDivisionError"):
        steps()


@pytest.mark.parametrize("place", [PLACES[0], PLACES[2]])
def test_an_error_on_one_rank_makes_both_stand_aside(place):
    def run(faulty):
        training.arguments()
        if faulty and torch.distributed.get_rank() == 1:
            inject(place)
        return steps(**averaging(True))

    compatfix.apply(only=["accumulation-window", "ddp-last-batch-sync"])
    stock = ranks.on_two_ranks(partial(run, False))
    compatfix.apply()
    assert ranks.on_two_ranks(partial(run, True)) == stock


@pytest.mark.parametrize("place", ["watch.sample:before_step", "watch.sample:after_step", "watch.watching:checks"])
def test_an_error_in_the_watch_changes_nothing(place, said):
    compatfix.apply()
    before = steps()
    inject(place)
    assert steps() == before
    assert len(said("ZeroDivisionError")) == 1


@pytest.mark.parametrize("method", ["compute_loss", "training_step"])
def test_a_users_exception_passes_through_untouched(method, said):
    error = LookupError("mine")

    def raising(self, *args, **kwargs):
        raise error

    compatfix.apply()
    with pytest.raises(LookupError) as caught:
        steps(type("Raises", (transformers.Trainer,), {method: raising}))
    assert caught.value is error and error.__context__ is None and not said("")


def alter_the_release(added):
    """Give the installed `training_step` one more line before `backward`, as a later release might."""
    lines = inspect.getsource(transformers.Trainer.training_step).splitlines()
    place = max(number for number, line in enumerate(lines) if "self.accelerator.backward(loss" in line)
    lines.insert(place, lines[place].partition("self.")[0] + added)
    space, made = vars(transformers.trainer), {}
    exec(compile("\n".join(["class Trainer:", *lines]), space["__file__"], "exec"), space, made)
    transformers.Trainer.training_step = made["Trainer"].training_step


def test_a_term_that_a_later_release_adds_before_backward_is_kept():
    alter_the_release("loss = loss + model.extra")
    compatfix.apply(strict=True)
    model = models.bert("ForMaskedLM")
    model.register_parameter("extra", torch.nn.Parameter(torch.zeros(())))
    (step,) = training.record(model, ROWS, gradient_accumulation_steps=4, max_steps=1)
    assert compatfix.status()["gradient-accumulation"].state == "applied"
    assert step.gradient[0] > 0.1


def test_a_release_that_scales_in_an_unknown_way_is_left_alone(said):
    alter_the_release("loss = loss * 3")
    stock = steps()
    compatfix.apply(only=["gradient-accumulation"])
    assert steps() == stock
    assert len(said("training_step multiplies the loss by")) == 1


def test_an_override_that_starts_to_change_the_loss_keeps_the_plan_and_is_told_once(said):
    class Later(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            loss = super().compute_loss(*args, **kwargs)
            return loss * 2 if self.state.global_step else loss

    compatfix.apply()
    plain, changed = (torch.tensor([one for one, _ in steps(cls, max_steps=3)]) for cls in (None, Later))
    assert torch.allclose(changed, plain * torch.tensor([[1], [2], [2]]), atol=1e-6)
    assert len(said("now changes it")) == 1


def test_wrapped_functions_show_their_own_parameters():
    def shown():
        owners = (transformers.Trainer, transformers.TrainingArguments, transformers.Seq2SeqTrainingArguments)
        functions = [*(one.__init__ for one in owners), transformers.Trainer.train, transformers.Trainer.compute_loss]
        return [(one.__code__.co_varnames, inspect.getfullargspec(one), one.__name__) for one in functions]

    stock = shown()
    compatfix.apply()
    assert shown() == stock


def test_the_weights_are_freed_with_the_trainer_without_a_collection():
    def freed():
        trainer = training.trainer_for(models.llama(), ROWS, gradient_accumulation_steps=2, max_steps=2)
        trainer.train()
        weight = weakref.ref(trainer.model.lm_head.weight)
        del trainer
        return weight() is None

    freed()  # what is imported in a first run can hold on to its frames
    gc.disable()
    stock = freed()
    compatfix.apply()
    freed()
    assert freed() >= stock


class Pickles(transformers.TrainerCallback):
    trainer = pickled = None

    def on_step_end(self, *args, **kwargs):
        Pickles.pickled = pickle.dumps(Pickles.trainer)


@pytest.mark.on(transformers=("4.46.0", "4.47.0"))  # later ones hold a weak reference
def test_a_trainer_can_be_pickled_during_a_run():
    compatfix.apply()
    Pickles.trainer = training.trainer_for(models.llama(), ROWS, parts={"callbacks": [Pickles]}, max_steps=1)
    Pickles.trainer.train()
    assert b"compatfix.core" not in Pickles.pickled and b"compatfix.training.scaling" not in Pickles.pickled


def test_nothing_is_left_on_a_trainer_or_its_parts_after_a_run():
    def attributes():
        trainer = training.trainer_for(models.llama(), ROWS, gradient_accumulation_steps=2, max_steps=1)
        trainer.train()
        return [set(vars(one)) for one in (trainer, trainer.model, trainer.accelerator, trainer.callback_handler)]

    stock = attributes()
    compatfix.apply()
    assert attributes() == stock


@pytest.mark.parametrize("method", ["compute_loss", "training_step"])
def test_a_method_that_a_callback_wraps_during_a_run_still_works_after_it(method):
    class Wraps(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            inner = getattr(trainer, method)
            setattr(trainer, method, lambda *args, **kwargs: inner(*args, **kwargs))

    compatfix.apply(strict=True)
    trainer = training.trainer_for(models.llama(), ROWS, parts={"callbacks": [Wraps]}, max_steps=2, learning_rate=0.0)
    first = trainer.train().training_loss
    assert trainer.evaluate(ROWS)["eval_loss"] > 0
    assert trainer.train().training_loss == pytest.approx(first, rel=1e-3)


@pytest.mark.parametrize("marks", [wraps, lambda stock: lambda function: function], ids=["wraps", "a bare closure"])
def test_a_foreign_wrapper_that_calls_ours_displaces_nothing(marks):
    compatfix.apply()
    mended, ours = steps(), transformers.Trainer.training_step
    transformers.Trainer.training_step = marks(ours)(lambda *args, **kwargs: ours(*args, **kwargs))
    assert not compatfix.status().ids("displaced")
    assert steps() == mended


def test_a_rebuilt_training_loop_is_told_of_with_the_faults_that_remain(said):
    rebuilt = transformers.Trainer._inner_training_loop
    compatfix.apply()
    transformers.Trainer._inner_training_loop = rebuilt
    steps()
    (message,) = said("other code replaced")
    assert "gradient-accumulation" in message
    assert compatfix.status()["gradient-accumulation"].state == "displaced"


@pytest.mark.on(python=("3.14",))
def test_an_annotation_that_is_known_only_to_type_checkers():
    class Annotated(transformers.Trainer):
        def compute_loss(self, model: Unknown, inputs, return_outputs=False, **kwargs) -> Unknown:  # noqa: F821
            return super().compute_loss(model, inputs, return_outputs, **kwargs)

    compatfix.apply(strict=True)
    assert steps(Annotated) == steps()
