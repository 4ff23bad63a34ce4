"""Classes for transformers 5 that only look like those of 4 give what they give unpatched."""

import gc
import json
import weakref
from pathlib import Path

import pytest
import torch
import transformers

import compatfix
from compatfix.probes.kit import folders, models, published

pytestmark = pytest.mark.on(transformers=("5.0.0",))
TEXT = torch.tensor([[5, 9, 14, 3]])


class Config(transformers.PretrainedConfig):
    model_type = "todays"

    def __init__(self, pad_token_id=0, **kwargs):
        super().__init__(pad_token_id=pad_token_id, **kwargs)


class Separate(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.table, self.head = torch.nn.Embedding(8, 4), torch.nn.Linear(4, 8, bias=False)
        self.post_init()

    def get_input_embeddings(self):
        return self.table

    def get_output_embeddings(self):
        return self.head


LOOKS = {
    "flag": {"_supports_flash_attn_2": False},
    "no-tied-keys": {"_tied_weights_keys": []},
    "head-mask": {"forward": lambda self, input_ids, head_mask=None: None},
    "pruning": {"_prune_heads": lambda self, heads: None},
}


@pytest.mark.parametrize("look", LOOKS)
def test_a_separate_head_stays_separate(look):
    compatfix.apply(strict=True)
    model = type("Looking", (Separate,), LOOKS[look])(Config())
    loaded = type(model).from_pretrained(folders.saved(model))
    assert model.head.weight is not model.table.weight and not folders.changed(model, loaded)
    assert not any(hasattr(loaded.config, name) for name in ("tie_word_embeddings", "eos_token_id", "prefix"))


@pytest.mark.parametrize(("saved_by", "is_tied"), [("Separate", True), ("BertModel", False)])
def test_a_checkpoint_of_transformers_4_without_a_head_ties_its_own_class(saved_by, is_tied):
    compatfix.apply(strict=True)
    saved = {"architectures": [saved_by], "transformers_version": "4.30.0"}
    model = Separate.from_pretrained(folders.written({"table.weight": torch.ones(8, 4)}, saved))
    again = Separate.from_pretrained(folders.saved(model))
    assert [one.head.weight is one.table.weight for one in (model, again)] == [is_tied] * 2


def test_only_a_read_that_would_raise_gets_an_old_default():
    def guarded(config):
        try:
            return config.eos_token_id
        except AttributeError:
            return 2

    compatfix.apply(strict=True)
    config = Config()
    assert (config.eos_token_id, getattr(config, "eos_token_id", 2), guarded(config)) == (None, 2, 2)
    assert transformers.LlamaConfig(rope_theta=50.0).rope_theta == 50
    assert not hasattr(transformers.LlamaConfig(), "rope_theta")


def test_compiled_code_gets_an_old_attribute_only_for_a_model_that_is_proved_old():
    compatfix.apply(strict=True)
    config = transformers.LlamaConfig(rope_theta=50.0)
    asking = torch.compile(lambda x: x * getattr(config, "rope_theta", 2), backend="eager", fullgraph=True)
    assert asking(torch.ones(())) == 2
    model = type("Old", (Separate,), {"_tied_weights_keys": ["head.weight"]})(config)
    assert torch.compile(lambda x: x * model.config.rope_theta, backend="eager")(torch.ones(())) == 50


def subclasses(parent):
    class Naming(parent):
        def forward(self, input_ids=None, past_key_values=None, **kwargs):
            if past_key_values is not None:
                kwargs["past_key_values"] = past_key_values
            return super().forward(input_ids=input_ids, **kwargs)

    class Ignoring(parent):
        def forward(self, input_ids=None, past_key_values=None, **kwargs):
            return super().forward(input_ids=input_ids, **kwargs)

    class Preparing(parent):
        def prepare_inputs_for_generation(self, input_ids, **kwargs):
            return super().prepare_inputs_for_generation(input_ids, **kwargs)

    return Naming, Ignoring, Preparing


@pytest.mark.on(transformers=("5.24.0",))
@pytest.mark.parametrize("model_type", ["bloom", "llama", "gpt2", "opt", "falcon", "gpt_neox", "mistral", "codegen"])
def test_a_subclass_continues_from_a_cache_as_it_does_unpatched(model_type):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 32}
    more = {"mistral": {"num_key_value_heads": 4}, "codegen": {"rotary_dim": 4}}.get(model_type, {})
    config = transformers.AutoConfig.for_model(model_type, **sizes, **more, pad_token_id=0, initializer_range=0.5)
    parent = transformers.AutoModelForCausalLM.from_config(config).eval()

    def continued(cls):
        (model := cls(config).eval()).load_state_dict(parent.state_dict())
        options = {"max_new_tokens": 3, "eos_token_id": -1, "return_dict_in_generate": True}
        first = model.generate(TEXT, **options)
        longer = torch.cat([first.sequences, TEXT], 1)
        return model.generate(longer, cache=first.cache, **options).sequences.tolist(), cls.__bases__

    unpatched = list(map(continued, subclasses(type(parent))))
    compatfix.apply(strict=True)
    assert list(map(continued, subclasses(type(parent)))) == unpatched


def test_an_old_class_gets_no_base_of_ours():
    compatfix.apply(strict=True)
    published.generated(model := published.OldDecoder(published.OldConfig()))
    assert not any(base.__module__.startswith("compatfix.legacy") for base in type(model).__mro__)


def test_a_tokenizer_with_its_own_code_takes_todays_calls():
    class Letters(published.OldTokenizer):
        _pad, letters, add_bos_token = transformers.PreTrainedTokenizer._pad, "_^abc ", False

    compatfix.apply(strict=True)
    saved = {"auto_map": {"AutoTokenizer": ["a.B", None]}, "clean_up_tokenization_spaces": False}
    Path(folder := folders.written({}, {}), "tokenizer_config.json").write_text(json.dumps(saved))
    tokenizer = Letters.from_pretrained(folder, chat_template="{{ messages[0].content }}")
    assert {*tokenizer.apply_chat_template([{"role": "user", "content": "ab"}])} == {"input_ids", "attention_mask"}


def test_del_frees_a_model_without_the_collector():
    compatfix.apply(strict=True)
    folder = folders.saved(models.llama())
    gc.disable()
    for _ in range(2):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        weight = weakref.ref(model.lm_head.weight)
        del model
    assert weight() is None
