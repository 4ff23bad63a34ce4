"""An adapter that is saved or merged gives, without compatfix, the outputs of the model that was trained."""

import functools
import tempfile

import pytest
import torch
import transformers

import compatfix
from compatfix.files.formats import weight_files
from compatfix.probes.kit import data, folders, models, training

from ..conftest import STACK
from .test_saving import SAVING, takes_parts, wrapped

pytestmark = pytest.mark.on(peft=("0.10.0",), transformers=("4.38.0",))
TEXT = {"input_ids": data.collate(data.tokens(2))["input_ids"]}

if STACK["peft"]:  # once for all forks
    import peft
    import transformers.models.llama.modeling_llama
    import transformers.trainer


def loader(model, cls=None):
    return functools.partial((cls or type(model)).from_pretrained, folders.saved(model))


def lora(*targets, **options):
    return peft.LoraConfig(target_modules=list(targets or ["q_proj"]), **{"init_lora_weights": False, **options})


def adapted(model, config=None):
    return peft.get_peft_model(model, config or lora())


def trained(model, **options):
    trainer = training.trainer_for(model, data.tokens(8), max_steps=2, **{**SAVING, **options})
    trainer.train()
    return trainer


def logits(model, batch=TEXT):
    return model.eval()(**batch).logits


def loads_as(model, load, folder=None, batch=TEXT):
    wanted, folder = logits(model, batch), folder or folders.saved(model)
    compatfix.revert()
    return torch.allclose(logits(peft.PeftModel.from_pretrained(load(), folder), batch), wanted, atol=1e-5)


def test_trained_biases_and_a_norm_that_was_frozen_again_are_kept_also_by_a_second_save():
    compatfix.apply(strict=True)
    load = loader(models.llama(attention_bias=True))
    model = adapted(load(), lora(bias="lora_only"))
    model.get_base_model().model.norm.requires_grad_(True)
    trained(model)
    model.requires_grad_(False)
    assert loads_as(model, load, folders.saved(peft.PeftModel.from_pretrained(load(), folders.saved(model))))


def test_running_statistics_are_kept():
    compatfix.apply(strict=True)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    load, batch = (
        loader(models.build("ResNetForImageClassification", config)),
        {"pixel_values": torch.randn(2, 3, 8, 8)},
    )
    model = adapted(load(), lora("convolution"))
    model.train()(**batch)
    assert loads_as(model, load, batch=batch)


@pytest.mark.parametrize("before", [True, False], ids=["before", "after"])
def test_a_frozen_layer_that_the_script_has_put_in_is_kept(before):
    compatfix.apply(strict=True)
    load = loader(models.llama())
    inner = load()
    model = None if before else adapted(inner)
    inner.lm_head = torch.nn.Linear(16, data.WORDS, bias=False).requires_grad_(False)
    assert loads_as(model or adapted(inner), load)


@pytest.mark.on(peft=("0.17.0",))
def test_prompt_tuning_keeps_a_new_pooler():
    compatfix.apply(strict=True)
    load = loader(models.bert("ForMaskedLM"), transformers.BertForSequenceClassification)
    assert loads_as(adapted(load(), peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2)), load)


def test_an_adapter_that_the_model_itself_was_given_keeps_a_trained_norm():
    compatfix.apply(strict=True)
    load = loader(models.llama())
    model = load()
    model.add_adapter(lora())
    model.model.norm.requires_grad_(True)
    folder = f"{trained(model).args.output_dir}/checkpoint-2"
    assert loads_as(model, load, folder)
    assert torch.allclose(logits(type(model).from_pretrained(folder)), logits(model), atol=1e-5)


def test_a_merged_adapter_is_kept_under_the_next_unless_the_merged_model_was_saved():
    compatfix.apply(strict=True)
    load = loader(models.llama())
    merged = adapted(load(), lora("v_proj")).merge_and_unload()
    folders.saved(merged)
    assert all("lora_" in name for name in weight_files.names(folders.saved(adapted(merged))))
    assert loads_as(adapted(adapted(load(), lora("v_proj")).merge_and_unload()), load)


@pytest.mark.on(peft=("0.13.0",))
@pytest.mark.parametrize("options", [{}, {"init_lora_weights": "pissa"}, {"use_dora": True}], ids=str)
def test_an_adapter_that_lacked_nothing_is_saved_as_before(options, said):
    def names():
        model = adapted(load(), lora("v_proj", modules_to_save=["norm"], task_type="CAUSAL_LM", **options))
        model.add_adapter("other", lora())
        trained(model)
        model.to(torch.bfloat16).merge_adapter()
        model.unmerge_adapter()
        folder = folders.saved(model.float())
        return weight_files.names(folder), weight_files.names(f"{folder}/other")

    load = loader(models.llama(tie_word_embeddings=True))
    stock = names()
    compatfix.apply(strict=True)
    assert names() == stock and not said("adapter")


def test_what_the_call_leaves_out_stays_out(said):
    compatfix.apply(strict=True)
    model, folder = adapted(loader(models.llama())()), tempfile.mkdtemp()
    model.get_input_embeddings().requires_grad_(True).weight.data += 1
    model.save_pretrained(folder, save_embedding_layers=False)
    assert all("lora_" in name for name in weight_files.names(folder)) and not said("")
    model.save_pretrained(folder, state_dict={name: one for name, one in model.state_dict().items() if "lora_" in name})
    assert all("lora_" in name for name in weight_files.names(folder)) and said("saved without")


def test_a_release_that_saves_the_pooler_itself_is_left_alone(said):
    from compatfix.probes.models import adapter_omissions

    def mended(model, state_dict=None, **options):
        pooler = {name: one for name, one in model.state_dict().items() if "pooler" in name}
        return {**stock(model, state_dict, **options), **pooler}

    stock, peft.peft_model.get_peft_model_state_dict = peft.peft_model.get_peft_model_state_dict, mended
    compatfix.apply(strict=True)
    assert not adapter_omissions.probe().broken and not said("adapter")


@pytest.mark.parametrize(
    "inside", [False, pytest.param(True, marks=takes_parts)], ids=["adapter-compiled", "base-compiled"]
)
def test_a_compiled_adapter_loads_afresh_and_resumes(inside):
    def made():
        torch.manual_seed(0)
        return adapted(wrapped(load())) if inside else wrapped(adapted(load()))

    compatfix.apply(strict=True)
    load = loader(models.llama())
    whole, rest = made(), made()
    folder = trained(whole, save_steps=1).args.output_dir
    trainer = training.trainer_for(rest, data.tokens(8), max_steps=2, **SAVING)
    trainer.train(training.without_rng_state(f"{folder}/checkpoint-1"))
    assert not folders.changed(whole, rest) and loads_as(whole, load, f"{folder}/checkpoint-2")


TIED = [
    (["lm_head"], {}),
    (["embed_tokens"], {}),
    (["lm_head", "embed_tokens"], {}),
    pytest.param(["embed_tokens"], {"ensure_weight_tying": True}, marks=pytest.mark.on(peft=("0.19.0",))),
]


@pytest.mark.parametrize(("targets", "options"), TIED, ids=str)
def test_merging_on_tied_layers_keeps_the_outputs_also_after_saving(targets, options):
    compatfix.apply(strict=True)
    model = adapted(loader(models.llama(tie_word_embeddings=True))(), lora(*targets, **options))
    trained(model)
    wanted, merged = logits(model), model.merge_and_unload()
    merged.tie_weights()
    folder = folders.saved(merged)
    compatfix.revert()
    for one in (merged, type(merged).from_pretrained(folder)):
        assert torch.allclose(logits(one), wanted, atol=1e-4)


def test_merging_elsewhere_leaves_the_head_tied():
    compatfix.apply(strict=True)
    merged = adapted(models.llama(tie_word_embeddings=True)).merge_and_unload()
    assert merged.lm_head.weight is merged.model.embed_tokens.weight and merged.config.tie_word_embeddings


@pytest.mark.parametrize("where", ["model", "layer"])
def test_a_release_that_unties_when_it_merges_is_left_alone(where, said):
    def mended(self, *args, **kwargs):
        head = self.model.lm_head.base_layer if where == "model" else self.base_layer
        head.weight = torch.nn.Parameter(head.weight.clone())
        return stock(self, *args, **kwargs)

    owner, name = (peft.LoraModel, "merge_and_unload") if where == "model" else (peft.tuners.lora.Linear, "merge")
    stock = getattr(owner, name)
    setattr(owner, name, mended)
    compatfix.apply(strict=True)
    model = adapted(models.llama(tie_word_embeddings=True), lora("lm_head"))
    assert torch.allclose(logits(model), logits(model.merge_and_unload()), atol=1e-4) and not said("merge-tied-head")


@pytest.mark.on(peft=("0.14.0",))
@pytest.mark.parametrize("kind", ["ia3", "lora_bias", "trained bias"])
def test_an_adapter_that_is_saved_while_merged_acts_once_on_the_bias(kind):
    compatfix.apply(strict=True)
    load = loader(models.llama(attention_bias=True))
    ia3 = peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[])
    model = adapted(load(), ia3 if kind == "ia3" else lora("v_proj", lora_bias=True, init_lora_weights=True))
    bias = model.get_base_model().model.layers[0].self_attn.v_proj.base_layer.bias
    if kind == "ia3":
        bias.data.normal_()
        load = loader(model.unload())
        model = adapted(load(), ia3)
    bias.requires_grad_(kind == "trained bias")
    for one in model.parameters():
        one.data += torch.randn_like(one) * one.requires_grad
    model.merge_adapter()
    folder = folders.saved(model)
    assert any("base_layer" in name for name in weight_files.names(folder)) == (kind == "trained bias")
    assert loads_as(model, load, folder)


@pytest.mark.on(peft=("0.14.0",))
def test_a_bare_encoders_new_pooler_is_saved_only_once_it_is_seen_in_use():
    from peft.utils.hotswap import hotswap_adapter

    compatfix.apply(strict=True)
    load = loader(models.bert("ForMaskedLM"), transformers.BertModel)
    model = adapted(load(), lora("query", "dense", init_lora_weights=True))
    unused = folders.saved(model)
    model.pooler.dense.lora_B["default"].weight.data.fill_(1)
    assert any("pooler.dense.base_layer" in name for name in weight_files.names(folders.saved(model)))
    compatfix.revert()
    hotswap_adapter(peft.PeftModel.from_pretrained(load(), unused), unused, "default", torch_device="cpu")


def is_plain(folder):
    return all("lora_" in name for name in weight_files.names(folder))


@pytest.mark.parametrize("change", ["same weights", "copied weights", "shrunk", "unmerged", "trainable"])
def test_an_adapter_whose_base_gives_everything_holds_only_lora(change, said):
    compatfix.apply(strict=True)
    model = loader(models.llama())(torch_dtype=torch.bfloat16)
    if change.endswith("weights"):
        old, model.lm_head = model.lm_head.weight, torch.nn.Linear(1, 1, bias=False)
        model.lm_head.weight = old if change == "same weights" else torch.nn.Parameter(old.float())
    elif change == "shrunk":
        model.resize_token_embeddings(data.WORDS - 2)
    elif change == "unmerged":
        (first := adapted(model)).merge_adapter()
        first.unmerge_adapter()
        model = first.unload()
    model = adapted(model)
    model.get_base_model().model.norm.requires_grad_(change == "trainable")
    model.peft_config["default"].base_model_name_or_path = None  # as when the Hub cannot be reached
    assert is_plain(folders.saved(model)) and not said("adapter-omissions")


@pytest.mark.parametrize("patched", [True, pytest.param(False, marks=pytest.mark.on(peft=("0.22.0",)))])
def test_what_one_adapter_adds_leaves_another_and_the_base_alone(patched):
    compatfix.apply(strict=True)
    load = loader(models.llama())
    first, second = adapted(load()), adapted(load())
    second.get_base_model().model.norm.requires_grad_(True).weight.data *= 3
    saved, wanted = [folders.saved(first), folders.saved(second)], [logits(first), logits(second), logits(load())]
    if not patched:
        compatfix.revert()
    model = peft.PeftModel.from_pretrained(load(), saved[0])
    model.load_adapter(saved[1], "second")
    got = [logits(model)]
    model.set_adapter("second")
    got.append(logits(model))
    with model.disable_adapter():
        got.append(logits(model))
    assert all(torch.allclose(one, other, atol=1e-5) for one, other in zip(got, wanted))


def test_an_adapter_with_a_frozen_layer_of_its_own_is_loaded_to_train_and_resumes():
    compatfix.apply(strict=True)
    load = loader(models.llama())
    model = adapted(load())
    model.get_base_model().model.norm.weight.data *= 3
    folder = training.without_rng_state(
        f"{trained(model, save_steps=1, optim='adamw_torch').args.output_dir}/checkpoint-1"
    )
    again = peft.PeftModel.from_pretrained(load(), folder, is_trainable=True)
    training.trainer_for(again, data.tokens(8), max_steps=2, optim="adamw_torch").train(folder)
    assert torch.allclose(logits(again), logits(model), atol=1e-5)


def stages(*targets):
    """A loader of the base, a first adapter's folder, and a loader of the base with that adapter merged."""
    load = loader(models.llama())
    first = folders.saved(adapted(load(), lora(*targets)))
    return load, first, lambda: peft.PeftModel.from_pretrained(load(), first).merge_and_unload()


def with_adapters(model, *saved, by_peft=True):
    for name, folder in zip(("one", "two"), saved):
        if by_peft and name == "one":
            model = peft.PeftModel.from_pretrained(model, folder, name)
        else:
            model.load_adapter(folder, name)
    return model


def activated(model, adapters):
    (model.base_model if isinstance(model, peft.PeftModel) else model).set_adapter(adapters)
    return logits(model)


def close(one, other):
    return torch.allclose(one, other, atol=1e-5)


@pytest.mark.parametrize("by_peft", [True, False], ids=["peft", "model"])
@pytest.mark.parametrize("target", ["q_proj", "v_proj"], ids=["same-layers", "other-layers"])
def test_a_second_stage_leaves_the_base_to_an_adapter_that_is_already_there(target, by_peft, said):
    compatfix.apply(strict=True)
    load, first, merged = stages("q_proj")
    second = adapted(merged(), lora(target))
    folder = folders.saved(second)
    model = with_adapters(load(), first, folder, by_peft=by_peft)
    assert close(activated(model, "one"), logits(merged())) and said("load it alone")
    assert close(activated(model, ["one", "two"]), logits(second))
    assert close(logits(with_adapters(load(), folder)), logits(second))


@pytest.mark.parametrize("target", ["q_proj", "v_proj"], ids=["same-layers", "other-layers"])
def test_an_adapter_that_is_loaded_after_a_second_stage(target, said):
    compatfix.apply(strict=True)
    load, first, merged = stages("q_proj")
    second = adapted(merged(), lora(target))
    model = with_adapters(load(), folders.saved(second), first)
    if target == "q_proj":
        assert close(logits(model), logits(second)) and said("Load this adapter first")
    else:
        assert close(activated(model, ["one", "two"]), logits(second)) and said("load it alone")


def test_a_second_stage_is_whole_when_it_is_loaded_twice_resumed_or_saved_again(said):
    compatfix.apply(strict=True)
    load, first, merged = stages("q_proj")
    second = adapted(merged())
    folder = folders.saved(second)
    assert close(activated(with_adapters(load(), folder, folder), "two"), logits(second)) and not said("alone")
    resumed = with_adapters(load(), first, first)
    resumed.load_adapter(folder, "one")
    assert close(logits(resumed), logits(second))
    assert loads_as(second, load, folders.saved(peft.PeftModel.from_pretrained(load(), folder)))


@pytest.mark.parametrize("bias", ["none", pytest.param("all", marks=pytest.mark.on(peft=("0.22.0",)))])
def test_the_biases_and_embeddings_that_peft_saves_still_load_beside_another_adapter(bias, said):
    compatfix.apply(strict=True)
    load, folder = loader(models.llama(attention_bias=True)), tempfile.mkdtemp()
    second = adapted(load(), lora(bias=bias))
    for name, one in second.named_parameters():
        one.data += torch.randn_like(one) * (one.requires_grad or "embed" in name)
    second.save_pretrained(folder, save_embedding_layers=True)
    model = with_adapters(load(), folders.saved(adapted(load())), folder)
    assert close(activated(model, "two"), logits(second)) and not said("alone")


def combined(model, how):
    if how != "weighted":
        return activated(model, ["one", "two"])
    model.add_weighted_adapter(["one", "two"], [1.0, 1.0], "both", combination_type="cat")
    model.set_adapter("both")
    return logits(model)


@pytest.mark.parametrize("how", ["weighted", "active", "active in the model"])
@pytest.mark.parametrize("factors", [(3, 3), (2, 3), (1, 3)], ids=str)
def test_adapters_are_combined_on_the_layer_that_they_agree_on_or_else_on_the_bases(factors, how, said):
    def scaled(factor):
        model = load()
        model.model.norm.weight.data *= factor
        return model

    load, saved, plain, alone = loader(models.llama()), [], [], []
    for factor in factors:
        plain.append(folders.saved(adapted(load())))
        compatfix.apply(strict=True)
        model = peft.PeftModel.from_pretrained(load(), plain[-1])
        model.get_base_model().model.norm.weight.data *= factor
        saved.append(folders.saved(model))
        alone.append(logits(model))
        compatfix.revert()
    agree, by_peft = len(set(factors)) == 1, how != "active in the model"
    wanted = combined(with_adapters(scaled(3 if agree else 1), *plain, by_peft=by_peft), how)
    compatfix.apply(strict=True)
    model = with_adapters(load(), *saved, by_peft=by_peft)
    assert close(combined(model, how), wanted) and bool(said("load it alone")) != agree
    assert close(activated(model, "one"), alone[0]) and close(activated(model, "two"), alone[1])
    if by_peft:
        model.base_model.set_adapter("both" if how == "weighted" else ["one", "two"])
        assert close(logits(model.merge_and_unload()), wanted)


@pytest.mark.on(peft=("0.13.0",))
def test_layers_that_the_user_listed_keep_pefts_error():
    compatfix.apply(strict=True)
    load = loader(models.llama())
    model = adapted(load(), lora(modules_to_save=["lm_head"]))
    model.get_base_model().model.norm.weight.data *= 3
    folder = folders.saved(model)
    with pytest.raises(ValueError, match="found 1 such"):
        combined(with_adapters(load(), folder, folder), "weighted")
