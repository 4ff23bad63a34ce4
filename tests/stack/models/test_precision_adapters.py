"""Adapters on a model that was loaded without a dtype."""

import pickle

import pytest
import torch
import transformers

import compatfix
from compatfix.probes.kit import data, folders, models, training

from .test_precision import load, share, stored

pytestmark = pytest.mark.on(transformers=("5.0.0",), peft=("0.18.0",))


def adapted(model, **options):
    import peft

    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "target_modules": "all-linear", **options}))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=2e-4)
    return model


def test_merge_and_unload_keeps_a_small_update():
    def merge(model):
        adapted(model).merge_and_unload()

    assert share(merge) < 0.8
    compatfix.apply(strict=True)
    assert share(merge) == pytest.approx(1, abs=0.1)


def test_merge_adapter_is_left_alone():
    def merged():
        (model := adapted(load(stored()))).merge_adapter()
        return model

    unpatched = merged()
    compatfix.apply(strict=True)
    assert not folders.changed(merged(), unpatched)


def test_merging_into_a_tied_head_leaves_the_embeddings():
    compatfix.apply(strict=True)
    model = load(folders.saved(models.llama(tie_word_embeddings=True).bfloat16()))
    before = model.get_input_embeddings().weight.clone()
    model = adapted(model, target_modules=["lm_head"], lora_alpha=800).merge_and_unload()
    assert torch.equal(model.get_input_embeddings().weight, before) and not torch.equal(model.lm_head.weight, before)
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}


def test_a_classifiers_head_learns_and_the_model_can_be_pickled():
    def trained(**options):
        torch.manual_seed(0)
        base = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3, **options)
        base.score.weight.data.fill_(0.25)
        model = adapted(base, task_type="SEQ_CLS", target_modules=["q_proj"])
        training.trainer_for(model, data.classes(16), max_steps=8, learning_rate=2e-4).train()
        return model, (base.score.modules_to_save["default"].weight.float() - 0.25).flatten()

    folder = stored()
    compatfix.apply(strict=True)
    (model, got), (_, wanted) = trained(), trained(dtype="float32")
    assert (got @ wanted / (wanted @ wanted)).item() == pytest.approx(1, abs=0.4)
    assert model.dtype == torch.bfloat16 and b"compatfix" not in pickle.dumps(model)
