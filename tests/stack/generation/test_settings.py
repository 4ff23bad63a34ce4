"""What the user gives `generate` and pipelines holds, and what they leave out is the model's."""

import json

import pytest
import torch
import transformers

import compatfix
from compatfix.probes.kit import data, folders, models, training

pytestmark = pytest.mark.on(transformers=("4.52.0",))
PROMPT = data.collate(data.tokens(2))["input_ids"]
LENGTH = {"max_new_tokens": 8, "min_new_tokens": 8, "pad_token_id": 0}


def generated(model, config):
    torch.manual_seed(0)
    return model.generate(PROMPT, generation_config=config).tolist()


def sampling():
    model = models.llama().eval()
    model.generation_config = transformers.GenerationConfig(do_sample=True, temperature=5.0)
    return model


def test_an_assigned_or_saved_setting_holds_and_one_that_is_left_out_is_the_models(tmp_path):
    greedy, sampled = (
        generated(model, transformers.GenerationConfig(**LENGTH)) for model in (models.llama(), sampling())
    )
    compatfix.apply(strict=True)
    (assigned := transformers.GenerationConfig(**LENGTH)).do_sample = False
    assert generated(sampling(), assigned) == greedy != sampled
    assert generated(sampling(), transformers.GenerationConfig(**LENGTH)) == sampled
    (tmp_path / "generation_config.json").write_text(json.dumps({**LENGTH, "do_sample": False}))
    assert generated(sampling(), transformers.GenerationConfig.from_pretrained(tmp_path)) == greedy
    assert not [name for name in assigned.to_dict() if "compatfix" in name or "given" in name]


@pytest.mark.on(transformers=("4.52.0", "5.0.0"))
def test_a_pipeline_whose_prompt_fills_max_length_goes_on_as_before():
    names = ["input_ids", "attention_mask"]
    core = folders.byte_level_tokenizer()[0]
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<unk>", model_input_names=names)
    model = models.llama(vocab_size=len(tokenizer), eos_token_id=None, use_cache=True)
    generator = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, do_sample=False)
    unpatched = (
        generator("a long prompt", max_length=4, truncation=True),
        generator("a", max_length=4, max_new_tokens=6),
    )
    compatfix.apply(strict=True)
    assert (
        generator("a long prompt", max_length=4, truncation=True),
        generator("a", max_length=4, max_new_tokens=6),
    ) == unpatched


@pytest.mark.parametrize("length", [12, 20])  # 20 is also the global default
@pytest.mark.parametrize("of_task", [None, {"text-generation": {"do_sample": True, "max_length": 30}}])
def test_what_a_pipeline_was_made_with_holds(of_task, length):
    names = ["input_ids", "attention_mask"]
    core = folders.byte_level_tokenizer()[0]
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<unk>", model_input_names=names)
    model = models.llama(vocab_size=len(tokenizer), eos_token_id=None, use_cache=True).eval()
    greedy = model.generate(**tokenizer("a", return_tensors="pt"), max_length=length, do_sample=False)[0].tolist()
    model.config.task_specific_params = of_task
    compatfix.apply(strict=True)
    generator = transformers.pipeline("text-generation", model, tokenizer=tokenizer, do_sample=False, max_length=length)
    assert generator("a", return_tensors=True)[0]["generated_token_ids"] == greedy
    assert generator("a", return_tensors=True, max_length=8)[0]["generated_token_ids"] == greedy[:8]
    if hasattr(generator, "generation_config"):
        generator.generation_config.max_length = 10
        assert generator("a", return_tensors=True)[0]["generated_token_ids"] == greedy[:10]


@pytest.mark.on(transformers=("5.19.0",))
def test_the_length_in_a_config_that_a_pipeline_was_made_with_is_no_default():
    names = ["input_ids", "attention_mask"]
    core = folders.byte_level_tokenizer()[0]
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<unk>", model_input_names=names)
    model = models.llama(vocab_size=len(tokenizer), eos_token_id=None, use_cache=True).eval()

    def tokens():
        config = transformers.GenerationConfig(max_new_tokens=256, do_sample=False)
        generator = transformers.pipeline("text-generation", model, tokenizer=tokenizer, generation_config=config)
        return generator("a", return_tensors=True, max_length=8)

    unpatched = tokens()
    compatfix.apply(strict=True)
    assert tokens() == unpatched


def test_a_gradient_that_is_always_zero_is_reported():
    class Constant(models.Plain):
        def forward(self, input_ids, labels):
            return {"loss": super().forward(input_ids, labels)["loss"] * 0}

    compatfix.apply(strict=True)
    with pytest.raises(compatfix.BrokenInvariantError, match="zero-gradient"):
        training.trainer_for(Constant(), data.tokens(8), max_steps=3).train()


def test_a_config_that_is_derived_from_the_models_gives_no_setting():
    def derived():
        config = transformers.GenerationConfig.from_model_config(models.llama().config)
        config.update(**LENGTH)
        return generated(sampling(), config)

    unpatched = derived()
    compatfix.apply(strict=True)
    assert derived() == unpatched
