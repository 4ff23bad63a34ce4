"""A fine-tune loads as what was trained, or loading raises."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import compatfix
from compatfix.probes.kit import folders, models

from ..conftest import STACK

pytestmark = pytest.mark.on(peft=("0.10.0",), transformers=("4.38.0",))
TEXT = torch.arange(3, 9)[None]

if STACK["peft"]:
    import peft


def adapted(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **options))


def output(model):
    return model.eval()(input_ids=TEXT)[0]


def rekeyed(model, rename):
    file = f"{(folder := folders.saved(model))}/adapter_model.safetensors"
    save_file({rename(name): one for name, one in load_file(file).items() if rename(name)}, file, {"format": "pt"})
    return folder


def by_peft(model, folder):
    return peft.PeftModel.from_pretrained(model, folder)


def by_the_model(model, folder):
    model.load_adapter(folder)
    return model


RENAMINGS = {
    "compiled": lambda name: f"_orig_mod.{name}",
    "wrapped twice": lambda name: f"base_model.model.{name}",
    "without the head": lambda name: name.replace("model.model.", "model."),
    "from DDP": lambda name: f"module.{name}",
}


@pytest.mark.parametrize("load", [by_peft, by_the_model])
@pytest.mark.parametrize("how", RENAMINGS)
def test_keys_that_fit_in_one_way_are_loaded(how, load, said):
    compatfix.apply(strict=True)
    trained = adapted(models.llama())
    assert torch.allclose(output(load(models.llama(), rekeyed(trained, RENAMINGS[how]))), output(trained), atol=1e-6)
    assert said("adapter-keys") or load is by_the_model  # transformers 5 places some of these itself


def test_a_saved_module_is_found_under_a_wrapper_too():
    compatfix.apply(strict=True)
    trained = adapted(models.llama(), modules_to_save=["lm_head"])
    trained.lm_head.weight.data += 1
    assert torch.equal(output(by_peft(models.llama(), rekeyed(trained, RENAMINGS["compiled"]))), output(trained))


@pytest.mark.parametrize("load", [by_peft, by_the_model])
@pytest.mark.parametrize(
    "rename", [lambda name: "", lambda name: name.replace("layers", "blocks")], ids=["empty", "foreign"]
)
def test_an_adapter_of_which_nothing_fits_raises(rename, load):
    compatfix.apply()
    with pytest.raises(compatfix.NotRestoredError, match=r"(empty|blocks\.0.*), and the model expects .*layers\.0"):
        load(models.llama(), rekeyed(adapted(models.llama()), rename))


def test_a_load_on_fewer_layers_is_as_before(said):
    folder = folders.saved(adapted(models.llama(num_hidden_layers=2)))
    stock = output(by_peft(models.llama(), folder))
    compatfix.apply(strict=True)
    assert torch.equal(output(by_peft(models.llama(), folder)), stock) and not said("adapter-keys")


def test_a_state_dict_that_is_filtered_twice_is_saved_whole():
    compatfix.apply(strict=True)
    trained = adapted(models.llama())
    whole = trained.state_dict
    trained.state_dict = lambda *_, **__: peft.get_peft_model_state_dict(trained, whole())
    folder = folders.saved(trained)
    compatfix.revert()
    assert torch.equal(output(by_peft(models.llama(), folder)), output(trained))


@pytest.mark.parametrize("with_adapter", [False, True])
def test_a_model_that_was_saved_with_its_adapters_layers(with_adapter):
    compatfix.apply(strict=True)
    trained = adapted(models.llama())
    trained.merge_adapter()
    saved = {name: one for name, one in trained.state_dict().items() if with_adapter or "lora_" not in name}
    folder = folders.written(saved, trained.config.to_dict())
    if with_adapter:
        with pytest.raises(compatfix.NotRestoredError, match="merge_and_unload"):
            transformers.AutoModelForCausalLM.from_pretrained(folder)
    else:
        assert torch.allclose(
            output(transformers.AutoModelForCausalLM.from_pretrained(folder)), output(trained), atol=1e-6
        )


@pytest.mark.on(peft=("0.18.0",))
def test_an_adapters_config_keeps_its_newer_keys_only_if_one_is_set():
    import json

    def keys(**options):
        with open(
            f"{folders.saved(adapted(models.llama(attention_bias=True), **options))}/adapter_config.json"
        ) as file:
            return json.load(file).keys()

    compatfix.apply(strict=True)
    assert {"peft_version", "lora_bias"}.isdisjoint(keys())
    assert {"peft_version", "exclude_modules"} <= keys(exclude_modules=["k_proj"])


def test_a_direct_call_loads_keys_that_fit_and_warns_if_none_does(said):
    compatfix.apply(strict=True)
    trained, model = adapted(models.llama()), adapted(models.llama())
    saved = {name: one + 1 for name, one in peft.get_peft_model_state_dict(trained).items()}
    peft.set_peft_model_state_dict(trained, saved)
    assert not said("adapter-keys")
    peft.set_peft_model_state_dict(model=model, peft_model_state_dict={f"module.{k}": v for k, v in saved.items()})
    assert torch.equal(output(model), output(trained))
    assert peft.set_peft_model_state_dict(model, {"other": torch.ones(1)}).unexpected_keys == ["other"]
    assert said("no tensor that set_peft_model_state_dict")


def test_a_model_that_was_saved_as_an_attribute_named_model():
    compatfix.apply(strict=True)
    model = models.llama()
    folder = folders.written({f"model.{name}": one for name, one in model.state_dict().items()}, model.config.to_dict())
    assert torch.allclose(output(transformers.AutoModelForCausalLM.from_pretrained(folder)), output(model), atol=1e-6)


def test_the_loading_report_leaves_out_what_was_loaded_under_another_key():
    compatfix.apply(strict=True)
    model = models.llama()
    saved = {f"module.{name}": one for name, one in model.state_dict().items() if name != "model.norm.weight"}
    folder = folders.written({**saved, "other": torch.ones(1)}, model.config.to_dict())
    info = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)[1]
    assert [name.removeprefix("model.") for name in info["missing_keys"]] == ["norm.weight"]
    assert [name.removeprefix("model.") for name in info["unexpected_keys"]] == ["other"]
