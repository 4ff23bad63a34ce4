"""Keys, targets and attributes under the names that a model's layers have on another release."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import compatfix
from compatfix.core.versions import Span, loaded_in
from compatfix.probes.files.renamed_modules import clip
from compatfix.probes.kit import data, folders, models

pytestmark = pytest.mark.on(transformers=("4.46.0",))
IS_NEW = loaded_in("transformers", Span("5.9.0"))
VIT = {
    "encoder.layer.": "layers.",
    "attention.attention.value": "attention.v_proj",
    "attention.attention.query": "attention.q_proj",
}
VIT |= {"attention.attention.key": "attention.k_proj", "attention.output.dense": "attention.o_proj"}
VIT |= {"intermediate.dense": "mlp.fc1", "output.dense": "mlp.fc2"}
PIXELS = torch.arange(192.0).sin().view(1, 3, 8, 8)


def elsewhere(name):
    for old, new in VIT.items():
        name = name.replace(new, old) if IS_NEW else name.replace(old, new)
    return name


def scrambled(model):
    for weight in model.parameters():
        weight.data.normal_()
    return model


def test_a_state_dict_loads_into_a_module_of_the_users():
    saved, model = (torch.nn.ModuleDict({"encoder": part}) for part in (scrambled(models.vit()), models.vit()))
    state = {elsewhere(name): tensor for name, tensor in saved.state_dict().items()}
    keys = list(state)
    assert model.load_state_dict(state, strict=False).missing_keys
    compatfix.apply(strict=True)
    model.load_state_dict(state)
    assert not folders.changed(saved, model) and list(state) == keys


@pytest.mark.on(transformers=("4.46.0", "5.6.0"))
def test_an_encoder_that_a_later_release_saved_loads_whole():
    saved = scrambled(clip())
    state = {name.removeprefix("text_model."): tensor for name, tensor in saved.state_dict().items()}
    compatfix.apply(strict=True)
    assert not folders.changed(saved, type(saved).from_pretrained(folders.written(state, saved.config.to_dict())))


def test_a_key_that_is_there_under_both_names_is_left_alone():
    compatfix.apply(strict=True)
    state = (saved := scrambled(models.vit())).state_dict()
    strays = {elsewhere(name): tensor * 0 for name, tensor in state.items() if elsewhere(name) != name}
    result = (model := models.vit()).load_state_dict({**state, **strays}, strict=False)
    assert set(result.unexpected_keys) == set(strays) and not folders.changed(saved, model)


def test_experts_are_fused_or_taken_apart():
    saved, model = scrambled(models.mixtral()), models.mixtral()
    state = load_file(f"{folders.saved(saved)}/model.safetensors")  # each release saves them apart
    if not IS_NEW:
        start = "model.layers.0.block_sparse_moe."
        parts = [torch.stack([state.pop(f"{start}experts.{at}.w{w}.weight") for at in range(4)]) for w in (1, 3, 2)]
        state |= {f"{start}experts.gate_up_proj": torch.cat(parts[:2], 1), f"{start}experts.down_proj": parts[2]}
        state = {name.replace("block_sparse_moe", "mlp"): tensor for name, tensor in state.items()}
    compatfix.apply(strict=True)
    model.load_state_dict(state)
    assert not folders.changed(saved, model)


@pytest.mark.on(transformers=("5.9.0",))
def test_old_attributes_can_be_read_and_are_not_found():
    compatfix.apply(strict=True)
    text, vit = clip(), models.vit().vit
    assert text.text_model.final_layer_norm is text.final_layer_norm and vit.encoder.layer is vit.layers
    assert list(vit.encoder.parameters()) == list(vit.layers.parameters())
    assert not hasattr(text, "text_model") and getattr(vit, "encoder", None) is None
    assert "text_model" not in dir(text) and "final_layer_norm" in dir(text)
    assert "text_model" not in str(text.state_dict().keys())


@pytest.mark.on(peft=())
@pytest.mark.parametrize("loader", ["from_pretrained", "load_adapter"])
def test_an_adapter_loads_with_its_ranks(tmp_path, loader):
    import peft

    value, first = ("v_proj", "fc1") if IS_NEW else ("value", "intermediate.dense")
    config = peft.LoraConfig(r=2, target_modules=[value, first], rank_pattern={value: 4}, init_lora_weights=False)
    (saved := peft.get_peft_model(models.vit(), config).eval()).save_pretrained(tmp_path)
    tensors = load_file(file := tmp_path / "adapter_model.safetensors")
    save_file({elsewhere(name): tensor for name, tensor in tensors.items()}, file)
    value, first = ("value", "intermediate.dense") if IS_NEW else ("v_proj", "fc1")
    settings = json.loads((file := tmp_path / "adapter_config.json").read_text())
    file.write_text(json.dumps({**settings, "target_modules": [value, first], "rank_pattern": {value: 4}}))
    compatfix.apply(strict=True)
    model = models.vit()
    if loader == "load_adapter":
        model.load_adapter(str(tmp_path))
    else:
        model = peft.PeftModel.from_pretrained(model, tmp_path)
    assert torch.allclose(model.eval()(PIXELS).logits, saved(PIXELS).logits, atol=1e-6)


@pytest.mark.on(peft=())
def test_targets_are_translated_only_if_none_is_found():
    import peft

    def adapted(*targets):
        model = peft.get_peft_model(models.vit(), peft.LoraConfig(target_modules=list(targets)))
        return [name for name, module in model.named_modules() if hasattr(module, "lora_A")]

    own, others = (("q_proj", "v_proj"), ("query", "value"))[:: 1 if IS_NEW else -1]
    unpatched = adapted(*own), adapted(own[0], others[1])
    compatfix.apply(strict=True)
    assert (adapted(*others), adapted(own[0], others[1])) == unpatched
    with pytest.raises(ValueError, match="not found"):
        adapted("nothing")


@pytest.mark.on(transformers=("5.0.0",))
@pytest.mark.parametrize(("saved_by", "is_refused"), [("4.46.1", True), ("5.0.0", False)])
def test_a_dropped_setting_is_refused_if_it_counted_where_the_model_was_saved(saved_by, is_refused):
    model = models.bert("Model")
    config = {**model.config.to_dict(), "position_embedding_type": "relative_key", "transformers_version": saved_by}
    folder = folders.written(model.state_dict(), config)
    compatfix.apply()
    if is_refused:
        with pytest.raises(compatfix.IgnoredSettingError, match="position_embedding_type.*4.57.6"):
            transformers.AutoModel.from_pretrained(folder)
    else:
        ids, loaded = data.collate(data.tokens(2))["input_ids"], transformers.AutoModel.from_pretrained(folder)
        assert torch.equal(loaded(ids, head_mask=torch.ones(2))[0], loaded(ids, head_mask=[None])[0])
