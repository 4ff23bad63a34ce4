"""PEFT, TRL and sentence-transformers pick branches with `hasattr`, so a restored member must not mislead them."""

import copy

import pytest
import torch

import compatfix
from compatfix.core import catalogue
from compatfix.core.fix import NEW_CODE, OLD_CODE
from compatfix.probes.kit import models, published, training
from compatfix.probes.kit.published import PROMPTS, generated

from .script_for_old_names import tokenizer

pytestmark = pytest.mark.on(peft=("0.13.0",))


def assert_unchanged(observe):
    wanted = observe()
    compatfix.apply(only=[fix.id for fix in catalogue.records().values() if fix.kind in (OLD_CODE, NEW_CODE)])
    torch.testing.assert_close(observe(), wanted, rtol=0, atol=0)


def lora(model, target="q_proj"):
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=[target], init_lora_weights=False)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("method", ["PrefixTuningConfig", "PromptTuningConfig"])
def test_peft_builds_its_caches_as_unpatched(method):
    import peft

    def observe():
        config = getattr(peft, method)(task_type="CAUSAL_LM", num_virtual_tokens=2)
        model = peft.get_peft_model(models.llama(initializer_range=0.5), config)
        return model(PROMPTS, attention_mask=PROMPTS.ne(0).long()).logits, generated(model)

    assert_unchanged(observe)


def test_an_old_decoder_generates_with_an_adapter():
    compatfix.apply()
    torch.manual_seed(0)
    model = lora(published.OldDecoder(published.OldConfig()), "attention")
    merged = copy.deepcopy(model).merge_and_unload()
    assert generated(model) == published.without_cache(merged)


def test_only_a_state_dict_that_hides_the_adapter_is_bypassed(tmp_path):
    from safetensors.torch import load_file

    compatfix.apply(only=["old-adapter-state-dict"])
    model = lora(models.llama())
    whole = model.state_dict
    model.state_dict = own = lambda **_: {name: torch.ones_like(one) for name, one in whole().items()}
    model.save_pretrained(tmp_path)
    assert [bool(one.eq(1).all()) for one in load_file(tmp_path / "adapter_model.safetensors").values()] == [True] * 2
    assert model.state_dict is own


def test_trainer_saves_the_adapter_of_alpaca_lora(tmp_path):
    import peft
    import transformers

    compatfix.apply()
    model = lora(models.llama())
    whole = model.state_dict
    model.state_dict = lambda *args, **kwargs: peft.get_peft_model_state_dict(model, whole())
    transformers.Trainer(model, training.arguments()).save_model(tmp_path)
    compatfix.revert()
    loaded = peft.PeftModel.from_pretrained(models.llama(), tmp_path)
    assert torch.equal(loaded(PROMPTS).logits, model(PROMPTS).logits)


@pytest.mark.on(trl=("0.12.0",))
def test_trl_trains_as_unpatched(tmp_path):
    import datasets
    import trl

    def observe():
        options = {"max_steps": 2, "bf16": False, "use_cpu": True, "report_to": [], "save_strategy": "no"}
        pairs = datasets.Dataset.from_list([{"prompt": "a b", "chosen": " c", "rejected": " a a"}] * 2)
        model, parts = models.llama(), {"train_dataset": pairs, "processing_class": tokenizer()}
        parts["processing_class"].eos_token = "</s>"
        trl.DPOTrainer(model, models.llama(), args=trl.DPOConfig(str(tmp_path), **options), **parts).train()
        return model.state_dict()

    assert_unchanged(observe)


@pytest.mark.on(**{"sentence-transformers": ("3.0.0",)})
def test_sentence_transformers_encodes_as_unpatched(tmp_path):
    from sentence_transformers import SentenceTransformer

    for part in (models.bert("Model"), tokenizer()):
        part.save_pretrained(tmp_path)
    assert_unchanged(lambda: SentenceTransformer(str(tmp_path), device="cpu").encode(["a b c", "b"]))
