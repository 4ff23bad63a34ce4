"""Code written for an earlier release."""

import dataclasses
import gc
import inspect
import json
import runpy
import weakref
from pathlib import Path
from types import MethodType

import pytest
import transformers
from transformers import HfArgumentParser, Trainer, TrainingArguments

import compatfix
from compatfix.probes.kit import data, models, training

pytestmark = pytest.mark.on(transformers=("4.38.0",))
renamed = pytest.mark.on(transformers=("5.15.0",))
HERE = Path(__file__).parent


def fault(cls):
    return training.against_one_batch(
        models.llama(), data.tokens(8), training.next_token, cls=cls, gradient_accumulation_steps=4
    )


class OldMixin:
    def compute_loss(self, model, inputs, return_outputs=False):
        return super().compute_loss(model, inputs, return_outputs) * 1.0

    def training_step(self, model, inputs):
        return super().training_step(model, inputs)

    def log(self, logs):
        super().log({**logs, "mine": 1})

    def _get_train_sampler(self):
        return super()._get_train_sampler()


class DefinedBefore(OldMixin, Trainer):
    pass


@dataclasses.dataclass
class ConfigBefore(TrainingArguments):
    beta: float = 0.1


def test_a_script_written_for_4_40_gives_the_losses_that_it_gives_there():
    compatfix.apply()
    losses = runpy.run_path(str(HERE / "script_for_4_40.py"))["main"]()
    # Measured on 4.40.2. The matrix runs this test there too, so the figures cannot drift from it.
    assert losses == pytest.approx(json.loads((HERE / "script_for_4_40.json").read_text()), abs=2e-4)


@pytest.mark.on(transformers=("4.52.0",))
def test_mixins_defined_before_apply_warn_once_a_run(said):
    compatfix.apply()
    assert fault(DefinedBefore) is None
    assert fault(DefinedBefore) is None
    assert [len(said(f"OldMixin.{name} ")) for name in vars(OldMixin) if not name.startswith("__")] == [2] * 4
    compatfix.revert()
    with pytest.raises(TypeError):
        fault(DefinedBefore)


@pytest.mark.on(transformers=("4.46.0",))
def test_new_code_can_call_old_code_through_super():
    compatfix.apply()

    class New(DefinedBefore):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch=num_items_in_batch)

    assert fault(New) is None


def test_an_old_function_assigned_to_a_trainer():
    class Assigns(Trainer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.compute_loss = MethodType(lambda self, model, inputs: training.next_token(model, inputs), self)

    compatfix.apply()
    assert fault(Assigns) is None


@pytest.mark.on(transformers=("4.47.0",))
def test_private_methods_of_4_46():
    class Old(Trainer):
        def _maybe_log_save_evaluate(self, tr_loss, grad_norm, model, trial, epoch, ignore_keys_for_eval):
            super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, epoch, ignore_keys_for_eval)

        def _save_checkpoint(self, model, trial, metrics=None):
            super()._save_checkpoint(model, trial, metrics=metrics)

        def get_batch_samples(self, epoch_iterator, num_batches):
            return super().get_batch_samples(epoch_iterator, num_batches)

    compatfix.apply()
    options = {"cls": Old, "save_strategy": "steps", "save_steps": 1}
    assert training.against_one_batch(models.llama(), data.tokens(2), training.next_token, **options) is None


@pytest.mark.on(transformers=("4.48.1",))
def test_without_the_accumulation_fix_an_old_override_still_crashes():
    compatfix.apply(exclude=["gradient-accumulation"])
    with pytest.raises(TypeError):
        fault(DefinedBefore)


@renamed
def test_new_code_passes_untouched(said):
    stock = training.arguments(output_dir="out", eval_strategy="epoch", warmup_steps=0.1).to_dict()
    signatures = [inspect.signature(cls) for cls in (TrainingArguments, ConfigBefore, Trainer)]
    compatfix.apply()
    assert training.arguments(output_dir="out", eval_strategy="epoch", warmup_steps=0.1).to_dict() == stock
    assert [inspect.signature(cls) for cls in (TrainingArguments, ConfigBefore, Trainer)] == signatures
    assert not hasattr(TrainingArguments, "evaluation_strategy") and not hasattr(Trainer, "tokenizer")
    assert fault(None) is None
    assert not said("")


@renamed
def test_every_kind_of_subclass_takes_old_arguments(said):
    compatfix.apply()

    @dataclasses.dataclass
    class ConfigAfter(ConfigBefore):
        gamma: int = 1

    class Plain(TrainingArguments):
        def __init__(self, *args, delta=0, **kwargs):
            super().__init__(*args, **kwargs)

    assert "gamma" in inspect.signature(ConfigAfter).parameters
    for cls in (TrainingArguments, transformers.Seq2SeqTrainingArguments, ConfigBefore, ConfigAfter, Plain):
        made = training.arguments(cls=cls, evaluation_strategy="epoch", warmup_ratio=0.25, warmup_steps=0)
        assert (made.eval_strategy, made.get_warmup_steps(40), made.warmup_ratio) == ("epoch", 10, 0.25)
        assert len(said(f": {cls.__name__}(): transformers 4.51.0 replaced evaluation_strategy")) == 1
        assert dataclasses.replace(made, seed=1).warmup_steps == 0.25
    compatfix.revert()
    assert training.arguments(cls=ConfigAfter, gamma=2).gamma == 2


@renamed
@pytest.mark.parametrize(
    ("old", "read", "wanted"),
    [
        ({"warmup_ratio": 1.0}, lambda made: made.get_warmup_steps(40), 40),
        ({"warmup_ratio": 0.0, "warmup_steps": 7}, lambda made: made.get_warmup_steps(40), 7),
        ({"group_by_length": True}, lambda made: made.train_sampling_strategy, "group_by_length"),
        ({"group_by_length": False}, lambda made: made.train_sampling_strategy, "random"),
        ({"adafactor": True}, lambda made: made.optim, "adafactor"),
        ({"no_cuda": True}, lambda made: made.use_cpu, True),
        ({"per_gpu_eval_batch_size": 3}, lambda made: made.eval_batch_size, 3),
        ({"split_batches": True, "dispatch_batches": False}, lambda made: made.accelerator_config.split_batches, True),
        ({"include_inputs_for_metrics": True}, lambda made: made.include_for_metrics, ["inputs"]),
        ({"overwrite_output_dir": True, "save_safetensors": True}, lambda made: made.overwrite_output_dir, True),
        ({}, lambda made: (made.overwrite_output_dir, made.evaluation_strategy), (False, "no")),
    ],
)
def test_old_arguments_take_effect(old, read, wanted):
    compatfix.apply()
    assert read(TrainingArguments("out", **old)) == wanted


@renamed
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"evaluation_strategy": "epoch", "eval_strategy": "no"}, "evaluation_strategy and eval_strategy"),
        ({"warmup_ratio": 0.1, "warmup_steps": 5}, "warmup_ratio and warmup_steps"),
        ({"save_safetensors": False}, "Only safetensors"),
        ({"past_index": 2}, "past_index=2"),
    ],
)
def test_what_cannot_be_honoured_is_refused(given, message):
    compatfix.apply()
    with pytest.raises(compatfix.OldArgumentError, match=message):
        TrainingArguments("out", **given)


@renamed
def test_a_subclass_keeps_its_own_field_attribute_and_parameter(said):
    @dataclasses.dataclass
    class Field(TrainingArguments):
        warmup_ratio: float = 0.5

    class Parameter(TrainingArguments):
        def __init__(self, *args, warmup_ratio=0.5, **kwargs):
            super().__init__(*args, **kwargs)
            self.warmup_ratio = warmup_ratio

    class Attribute(TrainingArguments):
        def __post_init__(self):
            self.warmup_ratio = 0.5
            super().__post_init__()

    compatfix.apply()
    for cls in (Field, Parameter, Attribute):
        made = cls("out")
        assert (made.warmup_ratio, made.warmup_steps) == (0.5, 0)
        made.warmup_ratio = 0.25
        assert (made.warmup_ratio, made.warmup_steps) == (0.25, 0)
        assert len(said(f"{cls.__name__} defines its own warmup_ratio")) == 1


def test_introspection_gives_what_it_gives_unpatched():
    def seen():
        classes = (TrainingArguments, ConfigBefore, Trainer, transformers.Seq2SeqTrainer)
        inits = [cls.__init__ for cls in classes]
        names = [[name for name in dir(cls) if not name.startswith("__")] for cls in classes]
        return names, [(one.__code__.co_varnames, inspect.getfullargspec(one)) for one in inits]

    stock = seen()
    compatfix.apply(only=["old-training-arguments", "old-trainer-arguments", "old-method-overrides"])
    assert seen() == stock


def old_log(logs):
    pass


def test_a_trainer_with_an_old_function_is_freed_by_del():
    def trained():
        trainer = training.trainer_for(models.llama(), data.tokens(2), max_steps=1)
        trainer.log = old_log
        trainer.train()
        return weakref.ref(trainer)

    compatfix.apply(only=["old-method-overrides", "old-callback-arguments", "old-trainer-arguments"])
    trained()  # the first run's imports hold on to frames
    gc.disable()
    assert trained()() is None


@pytest.mark.on(transformers=("4.47.0",))
def test_nothing_is_kept_on_a_trainer_while_an_old_override_runs():
    class Old(Trainer):
        def log(self, logs):
            assert not [name for name in vars(self) if "compatfix" in name]
            super().log(logs)

    compatfix.apply(only=["old-method-overrides"])
    training.trainer_for(models.llama(), data.tokens(2), Old, max_steps=1).train()


@renamed
def test_old_names_can_be_assigned():
    compatfix.apply()
    made = TrainingArguments("out")
    made.warmup_ratio = 0.3
    assert made.get_warmup_steps(10) == 3
    made.warmup_ratio = 0.0
    assert made.get_warmup_steps(10) == 0
    assert made.no_cuda is made.use_cpu and not hasattr(made, "no_cuda")
    assert "warmup_ratio" in dir(made) and "no_cuda" not in dir(made)
    assert all(hasattr(made, name) for name in dir(made) if not name.startswith("_"))
    assert inspect.getmembers(TrainingArguments) and inspect.getmembers(made)


@renamed
def test_flags_and_config_files(tmp_path):
    compatfix.apply()
    parser = HfArgumentParser([ConfigBefore])
    flags = "--output_dir out --no_cuda --evaluation_strategy=epoch --overwrite_output_dir --warmup-ratio 0.5 --beta 2"
    keys = {
        "no_cuda": True,
        "evaluation_strategy": "epoch",
        "overwrite_output_dir": True,
        "warmup_ratio": 0.5,
        "beta": 2,
    }
    (tmp_path / "old.json").write_text(json.dumps(keys))
    parsed = [parser.parse_args_into_dataclasses(flags.split()), parser.parse_json_file(tmp_path / "old.json")]
    for (made,) in [*parsed, parser.parse_yaml_file(tmp_path / "old.json")]:
        assert (made.use_cpu, made.eval_strategy, made.overwrite_output_dir) == (True, "epoch", True)
        assert (made.warmup_steps, made.beta) == (0.5, 2)
    with pytest.raises(compatfix.OldArgumentError):
        parser.parse_args_into_dataclasses([*flags.split(), "--eval_strategy", "no"])
    with pytest.raises(ValueError, match="--unheard_of"):
        parser.parse_args_into_dataclasses([*flags.split(), "--unheard_of"])


@pytest.mark.on(transformers=("5.15.0",), tensorboard=())
def test_logging_dir_still_gets_the_logs(tmp_path):
    compatfix.apply()
    options = {"logging_dir": str(tmp_path), "report_to": ["tensorboard"], "max_steps": 1}
    training.trainer_for(models.llama(), data.tokens(2), **options).train()
    assert list(tmp_path.glob("events.*"))


@pytest.mark.on(transformers=("5.0.0",))
@pytest.mark.parametrize("seq2seq", [False, True])
def test_tokenizer(seq2seq):
    compatfix.apply()
    cls = transformers.Seq2SeqTrainer if seq2seq else Trainer
    arguments, tokenizer = training.arguments(cls=transformers.Seq2SeqTrainingArguments), models.llama().config
    trainer = cls(models.llama(), arguments, tokenizer=tokenizer)
    assert trainer.tokenizer is trainer.processing_class is tokenizer
    trainer.tokenizer = teacher = models.llama().config
    assert trainer.tokenizer is teacher and trainer.processing_class is tokenizer
    with pytest.raises(compatfix.OldArgumentError, match="tokenizer and processing_class"):
        cls(models.llama(), arguments, tokenizer=tokenizer, processing_class=object())


class AsksForTokenizer(transformers.TrainerCallback):
    def __init__(self):
        self.got = []

    def on_train_begin(self, args, state, control, tokenizer, **kwargs):
        self.got.append(tokenizer)

    def on_step_end(self, args, state, control, **kwargs):
        self.got.append(kwargs["tokenizer"])

    def on_train_end(self, args, state, control, model=None, tokenizer=None, **kwargs):
        self.got.append(tokenizer)


def trainer_with(processor, *callbacks):
    parts = {"processing_class": processor, "callbacks": list(callbacks)}
    return training.trainer_for(models.llama(), data.tokens(2), parts=parts, max_steps=1)


@pytest.mark.on(transformers=("4.46.0",))
@pytest.mark.parametrize("added", ["before apply", "to the constructor", "later"])
def test_a_callback_that_asks_for_the_tokenizer_gets_it(said, added):
    class Child(AsksForTokenizer):
        def on_train_begin(self, *args, **kwargs):
            super().on_train_begin(*args, **kwargs)

    callback, processor = Child(), object()
    if added != "before apply":
        compatfix.apply()
    trainer = trainer_with(processor, *[callback] * (added != "later"))
    compatfix.apply()
    if added == "later":
        trainer.add_callback(callback)
    trainer.train()
    assert callback.got == [processor] * 3
    assert len(said("AsksForTokenizer.on_")) == 3
    compatfix.revert()
    with pytest.raises(TypeError, match="tokenizer"):
        trainer.train()


@pytest.mark.on(transformers=("4.46.0",))
def test_a_callback_that_knows_the_new_keyword_gets_only_that(said):
    seen = []

    class Adapts(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            seen.append((kwargs.get("tokenizer"), kwargs.get("processing_class")))

    compatfix.apply()
    processor = object()
    trainer_with(processor, AsksForTokenizer())
    trainer_with(processor, Adapts()).train()
    assert seen == [(None, processor)]
    assert not said("asks for")


@renamed
def test_a_subclass_that_provides_an_old_name_itself_keeps_it(said):
    class Mixin:
        logging_dir = "mine"
        warmup_ratio = property(lambda self: self.seed / 100)

    class Mixed(TrainingArguments, Mixin):
        pass

    class Answers(TrainingArguments):
        def __getattr__(self, name):
            return "mine" if name == "logging_dir" else object.__getattribute__(self, name)

    compatfix.apply()
    mixed = training.arguments(cls=Mixed, seed=25)
    assert (mixed.logging_dir, Mixed.logging_dir, mixed.warmup_ratio) == ("mine", "mine", 0.25)
    assert training.arguments(cls=Answers).logging_dir == "mine"
    assert not said("The code reads")
