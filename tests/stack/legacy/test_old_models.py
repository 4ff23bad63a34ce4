"""Model, config and tokenizer classes of transformers 4. On 4.40.2 these tests show what such code got unpatched."""

import copy
import json
import pickle
import shutil

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

import compatfix
from compatfix.probes.kit import models, published
from compatfix.probes.kit.published import PROMPTS, generated, without_cache
from compatfix.source import installed

from ..conftest import STACK

pytestmark = pytest.mark.on(transformers=("4.38.0",))
from_5 = pytest.mark.on(transformers=("5.0.0",))


class CachingDecoder(published.OldDecoder):
    """It converts its tuples to a Cache and back, as the decoders of 2024 do."""

    def forward(self, input_ids, attention_mask=None, position_ids=None, past_key_values=None, **options):
        cache = transformers.DynamicCache.from_legacy_cache(past_key_values)
        assert cache.get_usable_length(input_ids.shape[1]) + input_ids.shape[1] == attention_mask.shape[1]
        assert cache.seen_tokens == cache.get_seq_length() and cache.get_max_length() is None
        outputs = super().forward(input_ids, attention_mask, position_ids, [cache[0]] if len(cache) else None)
        cache.update(*(one[:, :, -input_ids.shape[1] :] for one in outputs.past_key_values[0]), 0)
        outputs.past_key_values = cache.to_legacy_cache()
        return outputs


def decoder(cls=published.OldDecoder):
    torch.manual_seed(0)
    return cls(published.OldConfig())


def sharp_llama():
    return models.llama(initializer_range=0.5, eos_token_id=None)


def searches(model, **options):
    ways = ({}, {"num_beams": 3}, {"do_sample": True})
    return [generated(model, **way, **options) for way in ways]


@pytest.mark.parametrize("cls", [published.OldDecoder, CachingDecoder])
def test_an_old_decoder_generates_with_its_cache(cls):
    compatfix.apply()
    model, lengths = decoder(cls), []
    hook = model.words.register_forward_hook(lambda _, inputs, __: lengths.append(inputs[0].shape[1]))
    found = searches(model)
    hook.remove()
    assert lengths == [4, 1, 1, 1, 1, 1] * 3 and found[0] == without_cache(model)
    prepare = model.prepare_inputs_for_generation
    model.prepare_inputs_for_generation = lambda input_ids, attention_mask, **_: prepare(
        input_ids, None, attention_mask
    )
    assert found == searches(model) and found[0] != found[2]


def test_a_subclass_that_spells_out_forward_generates_as_its_parent():
    parent = sharp_llama()
    wanted = searches(parent)
    compatfix.apply()
    model = published.SpelledOut(copy.deepcopy(parent.config))
    model.load_state_dict(parent.state_dict())
    assert searches(model) == wanted


def test_remote_code_is_loaded_by_an_auto_class_and_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    compatfix.apply()
    model = decoder()
    model.config.auto_map = {"AutoConfig": "old.OldConfig", "AutoModelForCausalLM": "old.OldDecoder"}
    model.save_pretrained(tmp_path)
    shutil.copy(published.__file__, tmp_path / "old.py")
    with pytest.raises(ValueError, match="trust_remote_code|old-decoder"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=False)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=True)
    assert type(loaded).__module__.startswith("transformers_modules") and searches(loaded) == searches(model)


@from_5
def test_nothing_of_compatfix_stays_in_an_old_model(tmp_path):
    bases = published.OldDecoder.__bases__
    compatfix.apply()
    model = decoder()
    model.config.eos_token_id = 3
    model.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert saved["eos_token_id"] == 3 and not any(key.startswith("_") or key == "max_length" for key in saved)
    assert b"compatfix.legacy" not in pickle.dumps(model)
    compatfix.revert()
    assert published.OldDecoder.__bases__ == bases and not hasattr(model, "generate")
    assert not hasattr(transformers.DynamicCache, "from_legacy_cache")


@pytest.mark.parametrize("scaling", [None, {"type": "linear", "factor": 2.0}])
def test_an_old_config_keeps_its_rope_scaling_and_the_users_settings(scaling, tmp_path):
    compatfix.apply()
    given = published.OldConfig(rope_scaling=copy.copy(scaling), rope_theta=100.0, pad_token_id=5)
    published.OldDecoder(given).save_pretrained(tmp_path)
    for config in (given, published.OldDecoder.from_pretrained(tmp_path).config):
        assert (config.rope_scaling, config.rope_theta, config.pad_token_id) == (scaling, 100.0, 5)
        assert (config.bos_token_id, config.is_decoder, config.max_length) == (None, False, 20)


def test_a_frozen_parameter_stays_frozen_after_loading(tmp_path):
    class Frozen(published.OldDecoder):
        def __init__(self, config):
            super().__init__(config)
            self.places.requires_grad_(False)

    compatfix.apply()
    decoder(Frozen).save_pretrained(tmp_path)
    loaded = Frozen.from_pretrained(tmp_path)
    assert [name for name, weight in loaded.named_parameters() if not weight.requires_grad] == ["places.weight"]


@from_5
def test_upstreams_models_and_new_subclasses_see_todays_behaviour(said):
    class New(transformers.LlamaForCausalLM):
        def forward(self, input_ids=None, attention_mask=None, **kwargs):
            return super().forward(input_ids, attention_mask, **kwargs)

    def observed(model):
        cache = model(PROMPTS, use_cache=True).past_key_values
        config = model.config
        settings = (config.to_dict(), getattr(config, "rope_scaling", None), hasattr(config, "max_length"))
        return searches(model), type(model).__mro__, type(cache), len(next(iter(cache))), settings

    def all_observed():
        llama = sharp_llama()
        return [observed(model.eval()) for model in (llama, New(llama.config), models.gpt2())]

    wanted = all_observed()
    compatfix.apply(only=[fix.id for fix in compatfix.status() if fix.id.startswith("old-")])
    assert all_observed() == wanted and not said("")


def test_upstreams_model_takes_and_returns_tuples():
    compatfix.apply()
    model, ids = models.llama(num_hidden_layers=2).eval(), PROMPTS[1:]
    past = tuple((layer[0], layer[1]) for layer in model(ids[:, :2], use_cache=True).past_key_values)
    outputs = model(ids[:, 2:], past_key_values=past, use_cache=True)
    torch.testing.assert_close(outputs.logits, model(ids).logits[:, 2:])
    assert isinstance(outputs.past_key_values, tuple) and past[1][0].shape[2] == 2
    assert [[one.shape[2] for one in layer] for layer in outputs.past_key_values] == [[4, 4]] * 2


def test_mask_helpers_hide_padding_and_the_future():
    compatfix.apply()
    mask = torch.tensor([[1, 1, 0]])
    encoder, causal = (models.bert("Model", is_decoder=one) for one in (False, True))
    assert encoder.get_extended_attention_mask(mask, (1, 3)).eq(0).tolist() == [[[[True, True, False]]]]
    assert causal.get_extended_attention_mask(mask, (1, 3)).eq(0).int().tolist() == [[[[1, 0, 0], *[[1, 1, 0]] * 2]]]
    assert encoder.invert_attention_mask(mask).flatten().tolist() == [0, 0, torch.finfo().min]
    assert encoder.get_head_mask(None, 2) == [None] * 2
    assert encoder.get_head_mask(torch.ones(4), 2).shape == (2, 1, 4, 1, 1)


def test_a_rotary_embedding_from_its_sizes_equals_the_models_own():
    compatfix.apply()
    own = next(one for one in models.llama(rope_theta=100.0).modules() if hasattr(one, "inv_freq"))
    inputs = (torch.ones(1), torch.arange(5)[None])
    torch.testing.assert_close(modeling_llama.LlamaRotaryEmbedding(8, base=100.0)(*inputs), own(*inputs))


def test_the_list_of_norms_has_rms_norms_and_nothing_else():
    compatfix.apply()
    from transformers.trainer import ALL_LAYERNORM_LAYERS

    modules = dict(models.llama().named_modules())
    listed = [name for name, one in modules.items() if isinstance(one, tuple(ALL_LAYERNORM_LAYERS))]
    assert listed == [name for name in modules if name.endswith("norm")] != []


def test_an_old_tokenizer_pads_decodes_and_keeps_its_settings(tmp_path):
    compatfix.apply()
    tokenizer = published.OldTokenizer(padding_side="left", additional_special_tokens=["<x>"])
    batch = tokenizer(["a<x>b", "c"], padding=True)
    assert list(batch) == ["input_ids", "token_type_ids", "attention_mask"]
    assert batch.input_ids == [[1, 2, 6, 3], [0, 0, 1, 4]]
    assert tokenizer.batch_decode(batch.input_ids) == ["^a <x> b", "__^c"]
    assert (tokenizer.additional_special_tokens, tokenizer.additional_special_tokens_ids) == (["<x>"], [6])
    published.OldTokenizer(add_bos_token=False).save_pretrained(tmp_path)
    assert published.OldTokenizer.from_pretrained(tmp_path)("a").input_ids == [2]


@from_5
def test_upstreams_tokenizers_and_new_subclasses_see_todays_behaviour():
    class New(transformers.ByT5Tokenizer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)

    def observed(cls):
        tokenizer = cls()
        batch = tokenizer(["a<extra_id_0>b", "c"], padding=True, padding_side="left")
        return dict(batch), tokenizer.batch_decode(batch.input_ids), tokenizer.init_kwargs

    wanted = [observed(cls) for cls in (transformers.ByT5Tokenizer, New)]
    compatfix.apply()
    assert [observed(cls) for cls in (transformers.ByT5Tokenizer, New)] == wanted


def test_report_to_none_makes_a_trainer(tmp_path):
    compatfix.apply()
    trainer = transformers.Trainer(models.llama(), transformers.TrainingArguments(tmp_path, report_to=None))
    assert isinstance(trainer.args.report_to, list)


def test_doctor_reads_the_installed_source_for_names_that_no_table_lists():
    for module in (modeling_llama, transformers.modeling_utils, transformers.utils):
        names = [name for name in vars(module) if not name.startswith("__")]
        assert not [name for name in names if installed.lacks(f"{module.__name__}.{name}", STACK)]
    for path in (f"{modeling_llama.__name__}.NoSuchLayer", "transformers.no_such_module.Name"):
        assert installed.lacks(path, STACK) and not installed.lacks(path, {"transformers": "4.0.0"})
