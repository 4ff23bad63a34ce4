"""Loading, configuring, resizing and saving: more cases, and code that was right without the fixes."""

import copy
import io
import json
import pickle
import tempfile

import pytest
import tokenizers
import torch
import transformers

import compatfix
from compatfix.probes.kit import data, folders, models, training
from compatfix.probes.models.encoder_decoder_count import captioner

pytestmark = pytest.mark.on(transformers=("4.38.0",))
v5 = pytest.mark.on(transformers=("5.0.0",))
BATCH = data.collate(data.tokens(2))
SEQ2SEQ = {"vocab_size": data.WORDS, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}


def with_own_head(model):
    head = model.get_output_embeddings()
    head.weight = torch.nn.Parameter(torch.randn_like(head.weight))
    return model


def reloaded(model, **options):
    return type(model).from_pretrained(folders.saved(model), **options)


def untied_mt5():
    config = transformers.MT5Config(**SEQ2SEQ, tie_word_embeddings=False)
    return reloaded(with_own_head(models.build("MT5ForConditionalGeneration", config)))


@pytest.mark.parametrize("size", [{"new_num_tokens": 40}, {"pad_to_multiple_of": 64}], ids=["fewer", "padded"])
def test_resizing_keeps_an_untied_head_and_the_other_ties(size):
    compatfix.apply()
    model = untied_mt5()
    head = model.lm_head.weight.detach().clone()
    model.resize_token_embeddings(**size)
    for one in (model, reloaded(pickle.loads(pickle.dumps(model)))):
        assert torch.equal(one.lm_head.weight[:40], head[:40])
        assert one.encoder.embed_tokens.weight is one.shared.weight


def test_a_tied_model_stays_tied_through_resizing_and_saving(said):
    compatfix.apply()
    model = models.llama(tie_word_embeddings=True)
    model.lm_head = torch.nn.Linear(16, data.WORDS, bias=False)  # a new layer, which resizing is to tie
    model.resize_token_embeddings(64)
    for one in (model, reloaded(model)):
        assert one.lm_head.weight is one.model.embed_tokens.weight and one.config.tie_word_embeddings
    assert not said("")


@v5
def test_tying_by_hand_still_ties_and_says_what_it_replaces(said):
    compatfix.apply()
    model = untied_mt5()
    model.tie_weights()
    assert model.lm_head.weight is model.shared.weight and said("replaces lm_head.weight")


@v5
def test_a_config_that_the_user_sets_to_tied_ties_on_resizing(said):
    compatfix.apply()
    model = reloaded(models.llama(tie_word_embeddings=False))
    model.config.tie_word_embeddings = True
    model.resize_token_embeddings(64)
    assert model.lm_head.weight is model.model.embed_tokens.weight and not said("")


def test_post_init_keeps_resized_embeddings_but_draws_a_new_head():
    compatfix.apply()
    model = reloaded(models.llama())
    model.resize_token_embeddings(64)
    table = model.model.embed_tokens.weight.detach().clone()
    model.lm_head = torch.nn.Linear(16, 64, bias=False)
    model.post_init()
    assert torch.equal(model.model.embed_tokens.weight, table) and model.lm_head.weight.std() < 0.03


@pytest.mark.parametrize("make", [models.gpt2, lambda: models.bert("ForMaskedLM")], ids=["gpt2", "bert"])
def test_a_head_of_its_own_is_saved_so_that_it_loads_without_compatfix(make):
    compatfix.apply()
    model = with_own_head(make())
    folder = folders.saved(model)
    compatfix.revert()
    assert model.config.tie_word_embeddings and not folders.changed(model, type(model).from_pretrained(folder))


@v5
def test_loaded_weights_survive_every_way_of_writing_and_missing_ones_are_drawn():
    class Writing(folders.OwnModel):
        def _init_weights(self, module):
            if module is self.gated:
                self.plain.weight.data[0] = 0.0
                self.plain.bias.data = torch.ones(4)
                module.weight.data *= 2
                module.weight = torch.nn.Parameter(torch.eye(4))
                module.bias.data.fill_(9.0)

    compatfix.apply()
    tensors = {name: torch.randn_like(one) for name, one in Writing(transformers.LlamaConfig()).state_dict().items()}
    del tensors["gated.bias"]
    loaded = Writing.from_pretrained(folders.written(tensors, {})).state_dict()
    assert all(torch.equal(loaded[name], tensor) for name, tensor in tensors.items())
    assert loaded["gated.bias"].tolist() == [9.0] * 4


YARN = {"type": "yarn", "factor": 4.0}


@v5
@pytest.mark.parametrize("family", ["Qwen2", "Phi"])
@pytest.mark.parametrize("change", [{"rope_scaling": YARN}, {"rope_scaling": None}, {"rope_theta": 77.0}], ids=str)
def test_a_rope_setting_given_to_from_pretrained_is_as_if_the_config_were_made_with_it(family, change):
    cls, saved = getattr(transformers, f"{family}Config"), {**models.TEXT, "rope_theta": 5e5}
    wanted = cls(**copy.deepcopy({**saved, **change}))
    folder = folders.saved(models.build(f"{family}Model", cls(**saved, rope_scaling={"type": "linear", "factor": 2.0})))
    if "rope_theta" in change:
        wanted = cls(**{**saved, **change}, rope_scaling={"type": "linear", "factor": 2.0})
    compatfix.apply()
    model = getattr(transformers, f"{family}Model").from_pretrained(folder, **copy.deepcopy(change))
    folder = folders.saved(model)
    compatfix.revert()
    rates = models.build(f"{family}Model", wanted).rotary_emb.inv_freq
    assert all(torch.equal(one.rotary_emb.inv_freq, rates) for one in (model, type(model).from_pretrained(folder)))


@v5
def test_with_rope_by_layer_type_the_settings_reach_the_layers_that_they_did():
    compatfix.apply()
    config = transformers.Gemma3TextConfig()
    config.rope_theta, config.rope_scaling = 77.0, {"rope_type": "linear", "factor": 2.0}
    wanted = transformers.Gemma3TextConfig(rope_theta=77.0, rope_scaling={"rope_type": "linear", "factor": 2.0})
    assert config.rope_parameters == wanted.rope_parameters


@v5
def test_configs_that_were_right_are_as_before():
    class Own(transformers.LlamaConfig):
        def __init__(self, rope_theta=5.0, **kwargs):
            super().__init__(**kwargs)
            self.rope_theta = rope_theta

    def configs():
        whole, remote = transformers.LlamaConfig(), transformers.LlamaConfig(auto_map={"AutoModel": "own.Model"})
        whole.rope_scaling = {"rope_type": "linear", "factor": 2.0, "rope_theta": 9.0}
        remote.rope_scaling = None
        made = [whole, remote, Own(), transformers.GPT2Config(rope_theta=3.0), transformers.GPTNeoXConfig(rope_theta=3)]
        return [(vars(one), "rope_theta" in dir(one)) for one in made]

    stock = configs()
    compatfix.apply(only=["rope-settings"])
    assert configs() == stock


def gradients(model):
    model.zero_grad()
    model.train()(**BATCH).loss.backward()
    return training.gradient_of(model.parameters())


@pytest.mark.parametrize("worked_around", [False, True])
def test_checkpointing_behind_frozen_layers_gives_the_plain_gradient(worked_around):
    compatfix.apply()
    model = models.llama(num_hidden_layers=3)
    model.model.embed_tokens.requires_grad_(False)
    model.model.layers[0].requires_grad_(False)
    wanted = gradients(model)
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": True})
    calls = []
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    if worked_around:
        model.enable_input_require_grads()
    assert torch.allclose(gradients(copy.deepcopy(model)), wanted, atol=1e-7)
    if not worked_around and transformers.__version__ < "5":
        assert len(calls) == 1  # the frozen layer is not run again for a gradient that nothing needs


def test_reentrance_that_was_asked_for_is_kept_and_the_layers_are_trained():
    compatfix.apply()
    model, with_gradient = models.vit(), []
    model.vit.embeddings.requires_grad_(False)
    norm = next(one for one in model.modules() if isinstance(one, torch.nn.LayerNorm))
    norm.register_forward_pre_hook(lambda *_: with_gradient.append(torch.is_grad_enabled()))
    rows = [{"pixel_values": torch.randn(3, 8, 8), "labels": torch.tensor(1)}] * 2
    options = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}
    training.trainer_for(model, rows, max_steps=1, **options).train()
    assert with_gradient == [False, True] and norm.bias.any()


@pytest.mark.on(transformers=("4.57.6", "5.0.0"))
def test_a_checkpointed_model_compiles_to_one_graph():
    compatfix.apply()
    model = models.llama()
    model.model.embed_tokens.requires_grad_(False)
    wanted = gradients(model)
    model.gradient_checkpointing_enable()
    assert torch.allclose(gradients(torch.compile(model, backend="aot_eager", fullgraph=True)), wanted, atol=1e-6)


def test_a_checkpointed_model_pickles_without_compatfix():
    compatfix.apply()
    model, file = models.vit(), io.BytesIO()
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": True})
    functions = [vars(one).get("_gradient_checkpointing_func") for one in model.modules()]
    pickle.dump(next(filter(None, functions)), file)
    assert (
        b"compatfix" not in file.getvalue() and pickle.loads(file.getvalue()).func is torch.utils.checkpoint.checkpoint
    )


TEXT = "hello world 1234567, héllo"


def test_a_tokenizer_splits_as_its_file_says_also_after_saving():
    core, folder = folders.byte_level_tokenizer()
    steps = [tokenizers.pre_tokenizers.Digits(individual_digits=True), core.pre_tokenizer]
    core.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)
    core.save(f"{folder}/tokenizer.json")
    compatfix.apply()
    tokenizer, again = transformers.GPT2TokenizerFast.from_pretrained(folder), tempfile.mkdtemp()
    tokenizer.save_pretrained(again)
    for one in (tokenizer, copy.deepcopy(tokenizer), transformers.GPT2TokenizerFast.from_pretrained(again)):
        assert one.encode(TEXT) == core.encode(TEXT).ids and one.decode(one.encode(TEXT)) == TEXT


@v5
def test_a_prefix_space_that_was_asked_for_comes_once_also_after_saving():
    core, folder = folders.byte_level_tokenizer()
    steps = [tokenizers.pre_tokenizers.Digits(individual_digits=True), core.pre_tokenizer]
    core.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)
    core.save(f"{folder}/tokenizer.json")
    compatfix.apply(strict=True)
    load = transformers.GPT2Tokenizer.from_pretrained
    tokenizer = load(folder, add_prefix_space=True)
    again = folders.saved(tokenizer)
    wanted = core.encode(f" {TEXT}").ids
    assert tokenizer.encode(TEXT) == tokenizer.encode(f" {TEXT}") == load(again).encode(TEXT) == wanted
    assert tokenizers.Tokenizer.from_file(f"{again}/tokenizer.json").encode(TEXT).ids == wanted
    assert load(again, add_prefix_space=False).encode(TEXT) == core.encode(TEXT).ids


@v5
def test_lower_case_that_was_asked_for_is_kept():
    core, folder = folders.byte_level_tokenizer()
    compatfix.apply(strict=True)
    tokenizer = transformers.BertTokenizer.from_pretrained(folder, do_lower_case=True)
    assert tokenizer.tokenize("HELLO world") == core.encode("hello world").tokens


@v5
def test_a_tokenizer_has_the_kind_of_model_that_its_file_has():
    core = tokenizers.Tokenizer(tokenizers.models.WordPiece(unk_token="<unk>"))
    core.pre_tokenizer, folder = tokenizers.pre_tokenizers.Whitespace(), tempfile.mkdtemp()
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    core.train_from_iterator([TEXT], tokenizers.trainers.WordPieceTrainer(special_tokens=special, show_progress=False))
    core.save(f"{folder}/tokenizer.json")
    compatfix.apply()
    assert transformers.RobertaTokenizer.from_pretrained(folder).tokenize(TEXT) == core.encode(TEXT).tokens


@v5
def test_tokenizers_that_were_right_are_as_before(said):
    class Own(transformers.LlamaTokenizer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)

    def pipelines():
        loaded = [
            Own.from_pretrained(folder),
            transformers.GPT2Tokenizer.from_pretrained(folder, add_prefix_space=True),
        ]
        return [json.loads(one.backend_tokenizer.to_str()) for one in loaded]

    folder = folders.byte_level_tokenizer()[1]
    stock = pipelines()
    compatfix.apply()
    assert pipelines() == stock and not said("")


def factor_at(step, name, **options):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=1.0)
    return transformers.get_scheduler(name, optimizer, 2, 100, options).lr_lambdas[0](step)


@pytest.mark.on(transformers=(None, "5.4.0"))
def test_options_that_a_schedule_does_not_have_are_still_ignored():
    cases = [("inverse_sqrt", {"num_cycles": 2}), ("constant", {"timescale": 3}), ("cosine", {"num_cycles": 2})]
    stock = [factor_at(20, name, **options) for name, options in cases]
    compatfix.apply()
    assert [factor_at(20, name, **options) for name, options in cases] == stock


@pytest.mark.on(transformers=("4.39.0", "4.52.0"), torch=(None, "2.7.0"))
def test_each_layer_of_a_layer_wise_optimizer_gets_the_options():
    compatfix.apply()
    weight = torch.nn.Parameter(torch.zeros(1))
    inner = torch.optim.SGD([weight], lr=1.0)
    optimizer = transformers.trainer_pt_utils.LayerWiseDummyOptimizer({weight: inner})
    transformers.get_scheduler("polynomial", optimizer, 0, 2, {"power": 2.0, "lr_end": 0.0})
    weight.sum().backward()
    assert inner.param_groups[0]["lr"] == 0.25


@pytest.mark.on(transformers=("5.0.0", "5.6.0"))
def test_gemma3_still_needs_token_types_for_images_and_trains_on_text_as_with_zeros():
    compatfix.apply()
    parts = {"text_config": {**models.TEXT, "head_dim": 8}, "vision_config": dict(models.IMAGE)}
    config = transformers.Gemma3Config(**parts, mm_tokens_per_image=4, image_token_index=3)
    model = models.build("Gemma3ForConditionalGeneration", config).train()
    ids = BATCH["input_ids"][:1].clone()
    assert torch.allclose(model(ids).logits, model(ids, token_type_ids=torch.zeros_like(ids)).logits, atol=1e-6)
    ids[0, :4] = 3
    with pytest.raises(ValueError, match="token_type_ids"):
        model(ids, pixel_values=torch.randn(1, 3, 8, 8))


@pytest.mark.on(transformers=("4.46.0", "4.50.0"))
@pytest.mark.parametrize("worked_around", [False, True])
def test_a_composites_micro_batches_equal_one_batch(worked_around):
    def step(batch):
        model = captioner()
        options = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": 4 // batch, "max_steps": 1}
        trainer = training.trainer_for(model, rows, optim="sgd", learning_rate=1.0, **options)
        if worked_around:
            trainer.model_accepts_loss_kwargs = False
        trainer.train()
        return torch.cat([weight.detach().flatten() for weight in model.parameters()])

    compatfix.apply()
    rows = [{"pixel_values": torch.randn(3, 8, 8), "labels": row["labels"]} for row in data.tokens(4)]
    assert torch.allclose(step(1), step(4), atol=1e-5)
