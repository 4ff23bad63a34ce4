"""What a user's own model holds after `from_pretrained`."""

import copy
import pickle

import numpy
import pytest
import torch
import transformers

import compatfix
from compatfix.probes.kit import folders, models

pytestmark = pytest.mark.on(transformers=("4.38.0",))
v5 = pytest.mark.on(transformers=("5.0.0",))


class Tables(folders.OwnModel):
    """Buffers of several types, one from an argument, and one of upstream's modules under an own `_init_weights`."""

    made = 0

    def __init__(self, config, width=3):
        type(self).made += 1
        config.hidden_size *= 2
        super().__init__(config)
        self.register_buffer("mask", torch.ones(width, width, dtype=torch.bool).tril(), persistent=False)
        self.register_buffer("size", torch.tensor(config.hidden_size), persistent=False)
        self.register_buffer("nothing", torch.zeros(5), persistent=False)
        self.register_buffer("outside", torch.from_numpy(numpy.arange(3.0)).mul_(2), persistent=False)
        waves = torch.zeros(4, 6)
        waves[:, 0::2] = torch.sin(torch.arange(4.0)[:, None] * torch.linspace(1, 2, 3).to(waves.device))
        waves += 1
        self.register_buffer("waves", waves.t()[1:], persistent=False)
        self.register_buffer("twin", copy.deepcopy(waves), persistent=False)
        bert = transformers.BertConfig(**models.LAYERS, vocab_size=8)
        self.embeddings = transformers.models.bert.modeling_bert.BertEmbeddings(bert)


def test_every_buffer_is_as_init_makes_it_and_init_runs_once():
    compatfix.apply(strict=True)
    wanted = Tables(transformers.LlamaConfig(**models.TEXT), width=4)
    folder = folders.written(wanted.state_dict(), models.TEXT)
    loaded = dict(Tables.from_pretrained(folder, width=4).named_buffers())
    assert [name for name, buffer in wanted.named_buffers() if not torch.equal(buffer, loaded[name])] == []
    assert Tables.made == 2 and not hasattr(Tables.__init__, "__wrapped__")


def test_class_weights_and_plain_tensors_that_the_checkpoint_lacks_are_as_init_makes_them():
    class Weighted(transformers.BertForSequenceClassification):
        def __init__(self, config):
            super().__init__(config)
            self.criterion = torch.nn.CrossEntropyLoss(weight=torch.tensor([1.0, 3.0]))
            self.prior = torch.tensor([0.25, 0.75])
            self.post_init()

    compatfix.apply(strict=True)
    model = Weighted.from_pretrained(folders.saved(models.bert("ForSequenceClassification")))
    assert (model.criterion.weight.tolist(), model.prior.tolist()) == ([1, 3], [0.25, 0.75])
    model.criterion.weight[0] = 5
    assert Weighted.from_pretrained(folders.saved(model)).criterion.weight.tolist() == [5, 3]


class Extended(transformers.BertModel):
    def __init__(self, config):
        super().__init__(config)
        self.gate, self.chosen = torch.nn.Parameter(torch.full((64,), 0.5)), torch.nn.Parameter(torch.ones(3))
        self.later, self.legacy = torch.nn.Parameter(torch.empty(8)), torch.nn.Parameter(torch.Tensor(8))
        self.later.data.fill_(2.0).mul_(3)
        torch.nn.init.uniform_(self.legacy, 7.0, 8.0)
        self.pairing = torch.nn.Bilinear(16, 16, 2)
        self.post_init()

    def _init_weights(self, module):
        super()._init_weights(module)
        if module is self and hasattr(self, "chosen"):
            self.chosen.data.fill_(9.0)


@pytest.mark.parametrize("options", [{}, {"low_cpu_mem_usage": True, "torch_dtype": torch.bfloat16}], ids=str)
def test_new_parameters_are_as_init_makes_them_unless_init_weights_sets_them(options, said):
    compatfix.apply(strict=True)
    base = models.bert("Model")
    model = Extended.from_pretrained(folders.saved(base), **options)
    assert (set(model.gate.tolist()), set(model.later.tolist()), set(model.chosen.tolist())) == ({0.5}, {6}, {9})
    assert 7 <= model.legacy.min() < model.legacy.max() <= 8
    assert 0.2 < model.pairing.weight.abs().max() <= 0.25
    assert not folders.changed(base.to(model.dtype), model) and not said("uninitialised")
    assert b"compatfix" not in pickle.dumps(model)


def test_only_what_the_checkpoint_lacks_is_given_memory():
    class Huge(folders.OwnModel):
        def __init__(self, config):
            super().__init__(config)
            self.gate = torch.nn.Parameter(torch.full((2,), 0.5))
            torch.ones(1 << 50, device="meta").mul_(2)

    compatfix.apply(strict=True)
    assert Huge.from_pretrained(folders.saved(folders.OwnModel(transformers.LlamaConfig()))).gate.tolist() == [0.5] * 2


def test_a_new_head_and_the_random_numbers_after_it_are_as_before(said):
    class Headed(transformers.BertModel):
        def __init__(self, config):
            super().__init__(config)
            self.head = torch.nn.Linear(16, 3)
            self.post_init()

    def loaded():
        torch.manual_seed(1)
        return Headed.from_pretrained(folder).head.weight.tolist(), torch.rand(1).item()

    folder = folders.saved(models.bert("Model"))
    stock = loaded()
    compatfix.apply(strict=True)
    assert loaded() == stock and not said("")


@v5
def test_a_model_that_fills_its_buffers_and_reads_loaded_weights_loads_as_before(said):
    class Right(folders.OwnModel):
        def _init_weights(self, module):
            if module is self.gated:
                module.gate.data.copy_(self.plain.bias)
                torch.nn.init.normal_(module.bias)

    tensors = Right(transformers.LlamaConfig()).state_dict()
    folder = folders.written({name: tensor for name, tensor in tensors.items() if name != "gated.bias"}, {})
    torch.manual_seed(1)
    stock = Right.from_pretrained(folder)
    compatfix.apply()
    torch.manual_seed(1)
    patched = Right.from_pretrained(folder)
    assert not folders.changed(stock, patched) and torch.equal(patched.gated.gate, tensors["plain.bias"])
    assert not said("")


@v5
def test_a_buffer_that_cannot_be_made_again_is_named(said):
    class Borrowing(folders.OwnModel):
        def __init__(self, config):
            super().__init__(config)
            self.register_buffer("borrowed", without_values + 1, persistent=False)

    without_values = torch.ones(4, device="meta")
    compatfix.apply(strict=True)
    Borrowing.from_pretrained(folders.saved(folders.OwnModel(transformers.LlamaConfig())))
    assert said("borrowed of Borrowing has no value")


@v5
@pytest.mark.parametrize("exclude", [[], ["own-model-init"]], ids=str)
def test_a_shared_layer_whose_alias_comes_first_keeps_what_was_loaded(exclude, said):
    class Sharing(transformers.PreTrainedModel):
        config_class, _tied_weights_keys = transformers.LlamaConfig, {"alias.weight": "shared.weight"}

        def __init__(self, config):
            super().__init__(config)
            self.alias = self.shared = torch.nn.Embedding(6, 4)
            self.post_init()

    model = Sharing(transformers.LlamaConfig(tie_word_embeddings=True))
    compatfix.apply(exclude=exclude, strict=True)
    assert not folders.changed(model, Sharing.from_pretrained(folders.saved(model))) and not said("own-model")


def test_a_parameter_that_is_computed_from_a_new_one_agrees_with_it():
    class Normed(folders.OwnModel):
        def __init__(self, config):
            super().__init__(config)
            self.normed = torch.nn.utils.weight_norm(torch.nn.Conv1d(4, 4, 1))

    compatfix.apply(strict=True)
    layer = Normed.from_pretrained(folders.saved(folders.OwnModel(transformers.LlamaConfig()))).normed
    assert 0 < layer.weight_v.abs().max() <= 0.5
    assert torch.allclose(layer.weight_g, layer.weight_v.norm(dim=1, keepdim=True))


def test_a_seeded_buffer_is_made_again_and_the_class_is_not_touched():
    class Projecting(folders.OwnModel):
        def __init__(self, config):
            super().__init__(config)
            inits.append(vars(Projecting)["__init__"])
            torch.manual_seed(7)
            self.register_buffer("projection", torch.randn(4, 4), persistent=False)

    inits = []
    model = Projecting(transformers.LlamaConfig())
    folder = folders.saved(model)
    Projecting.from_pretrained(folder)
    stock = torch.rand(1)
    compatfix.apply(exclude=["own-model-init"], strict=True)
    assert torch.equal(Projecting.from_pretrained(folder).projection, model.projection)
    assert torch.rand(1) == stock and all(one is inits[0] for one in inits)


class Wide(folders.OwnModel):
    def __init__(self, config):
        super().__init__(config)
        self.wide, self.narrow = torch.nn.Linear(1024, 1024), torch.nn.Linear(4, 4)
        torch.nn.init.constant_(self.narrow.weight, 3.0)
        self.was_meta = self.wide.weight.is_meta
        self.post_init()

    def _init_weights(self, module):
        pass


def test_a_large_layer_gets_no_memory_in_init_and_default_values_if_it_is_new():
    compatfix.apply(strict=True)
    model = Wide.from_pretrained(folders.saved(folders.OwnModel(transformers.LlamaConfig())), low_cpu_mem_usage=True)
    assert model.was_meta and set(model.narrow.weight.flatten().tolist()) == {3}
    assert 0.03 < model.wide.weight.abs().max() <= 1 / 32


@v5
def test_an_init_that_works_only_on_the_meta_device_still_loads():
    class Copying(Wide):
        def __init__(self, config):
            super().__init__(config)
            self.narrow.weight.data.copy_(self.wide.weight[:4, :4])

    compatfix.apply(strict=True)
    model = Copying(transformers.LlamaConfig())
    assert not folders.changed(model, Copying.from_pretrained(folders.saved(model)))


@v5
def test_the_padding_tokens_loaded_embedding_is_kept_and_a_new_one_is_zero(tmp_path, said):
    sizes = {"d_model": 8, "n_head": 2, "d_head": 4, "d_inner": 8, "block_sizes": [1, 1], "vocab_size": 8}
    model = transformers.FunnelForMaskedLM(transformers.FunnelConfig(pad_token_id=0, **sizes))
    model.get_input_embeddings().weight.data[0] = 1.0  # the tied head trains it
    model.save_pretrained(tmp_path)

    def padding(one):
        return one.get_input_embeddings().weight[0].tolist()

    assert padding(type(model).from_pretrained(tmp_path)) == [0.0] * 8
    compatfix.apply(strict=True)
    assert padding(type(model)(model.config)) == [0.0] * 8 and not said("own-model-init")
    assert padding(type(model).from_pretrained(tmp_path)) == [1.0] * 8 and said("own-model-init")
    resized = type(model).from_pretrained(tmp_path, vocab_size=9, ignore_mismatched_sizes=True)
    assert padding(resized) == [0.0] * 8
