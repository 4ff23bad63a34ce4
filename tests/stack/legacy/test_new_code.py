"""Today's arguments on an earlier release. On the newest release these tests show what the arguments mean."""

import dataclasses
import json

import pytest
import torch
import transformers

import compatfix
from compatfix.probes.kit import models

pytestmark = pytest.mark.on(transformers=("4.38.0",))
before_5 = pytest.mark.on(transformers=(None, "5.0.0"))


@pytest.mark.parametrize(("dtype", "wanted"), [("auto", torch.bfloat16), ("float16", torch.float16)])
def test_dtype(dtype, wanted, tmp_path):
    models.llama().bfloat16().save_pretrained(tmp_path)
    compatfix.apply()
    auto = transformers.AutoModelForCausalLM
    assert auto.from_pretrained(tmp_path, dtype=dtype).dtype == wanted
    assert auto.from_config(models.llama().config, dtype=wanted).dtype == wanted


def test_dtype_beside_a_config_that_a_later_release_saved(tmp_path):
    models.llama().save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())
    settings["dtype"] = settings.pop("torch_dtype", "float32")
    (tmp_path / "config.json").write_text(json.dumps(settings))
    compatfix.apply()
    for cls in (transformers.AutoModelForCausalLM, transformers.LlamaForCausalLM):
        for options in ({}, {"config": transformers.AutoConfig.from_pretrained(tmp_path)}):
            assert cls.from_pretrained(tmp_path, dtype=torch.float16, **options).dtype == torch.float16


@pytest.mark.on(transformers=(None, "4.56.0"))
def test_a_models_own_dtype_is_not_translated(tmp_path):
    class Own(transformers.LlamaForCausalLM):
        def __init__(self, config, dtype=None):
            super().__init__(config)
            self.asked = dtype

    models.llama().save_pretrained(tmp_path)
    compatfix.apply()
    model = Own.from_pretrained(tmp_path, dtype=torch.float16)
    assert (model.asked, model.dtype) == (torch.float16, torch.float32)


@pytest.mark.parametrize(("given", "steps"), [(0.1, 5), (3, 3), (0, 0)])
def test_warmup_steps_in_a_call_a_flag_and_a_config_file(given, steps, tmp_path):
    compatfix.apply()
    parser, options = transformers.HfArgumentParser(transformers.TrainingArguments), {"output_dir": str(tmp_path)}
    made = [
        transformers.Seq2SeqTrainingArguments(**options, warmup_steps=given),
        *parser.parse_args_into_dataclasses(["--output_dir", str(tmp_path), "--warmup_steps", str(given)]),
        *parser.parse_dict({**options, "warmup_steps": given}),
    ]
    assert [one.get_warmup_steps(50) for one in made] == [steps] * 3


def test_renamed_arguments_reach_the_trainer(tmp_path):
    compatfix.apply()
    options = {"eval_strategy": "epoch", "train_sampling_strategy": "group_by_length", "report_to": []}
    examples, processor = [{"input_ids": [1, 2]}], transformers.ByT5Tokenizer()
    arguments = transformers.TrainingArguments(tmp_path, **options)
    trainer = transformers.Trainer(models.llama(), arguments, None, examples, examples, processing_class=processor)
    assert "LengthGrouped" in type(trainer._get_train_sampler()).__name__
    assert arguments.eval_strategy == "epoch" and trainer.processing_class is processor


@before_5
def test_a_subclass_keeps_its_own_field(tmp_path):
    compatfix.apply()

    @dataclasses.dataclass
    class Own(transformers.TrainingArguments):
        activation_checkpointing: bool = False

    (parsed,) = transformers.HfArgumentParser(Own).parse_dict({"output_dir": "out", "activation_checkpointing": True})
    for made in (parsed, Own(tmp_path, activation_checkpointing=True)):
        assert made.activation_checkpointing and not made.gradient_checkpointing


@before_5
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"warmup_steps": 0.1, "warmup_ratio": 0.2}, "warmup_steps and warmup_ratio"),
        ({"train_sampling_strategy": "sequential"}, "transformers>=5.2"),
    ],
)
def test_what_has_no_equivalent_is_refused(given, message, tmp_path):
    compatfix.apply()
    with pytest.raises(compatfix.OldArgumentError, match=message):
        transformers.TrainingArguments(tmp_path, **given)
