"""Names, loading keywords and model classes of earlier releases of transformers and accelerate."""

import importlib.util
import json
import pickle
import sys
from pathlib import Path

import pytest
import torch
import transformers

import compatfix
from compatfix.legacy import names
from compatfix.probes.kit import models

from ..conftest import STACK
from . import script_for_old_names

pytestmark = pytest.mark.on(transformers=("4.38.0",))
from_5 = pytest.mark.on(transformers=("5.0.0",))


def test_restored_names_give_what_they_gave():
    compatfix.apply()
    # Written by 4.40.2, where the matrix runs this test against upstream's own code.
    wanted = json.loads(Path(script_for_old_names.__file__).with_suffix(".json").read_text())
    assert {name: case() for name, case in script_for_old_names.CASES.items()} == wanted


def test_every_row_imports_or_says_what_to_do():
    compatfix.apply()
    for path in dict.fromkeys(row.old for row in names.NAMES if row.package in ("transformers", "accelerate")):
        check_row(path)


def check_row(path):
    module, _, name = path.partition(":")
    row = names.in_force(path, STACK[module.partition(".")[0]])
    statement = f"from {module} import {name.partition('.')[0]}; {name}" if name else f"import {module}"
    if row and row.fate != names.GONE:
        exec(statement, {})
    elif row and "." in name:  # a class's member, which only doctor can explain
        owner, member = name.split(".")
        assert not hasattr(getattr(importlib.import_module(module), owner), member), path
    elif row and not name:
        with pytest.raises(ImportError):
            exec(statement, {})
    elif row:
        holder = importlib.import_module(module)
        assert not hasattr(holder, name)
        with pytest.raises(AttributeError, match=f"{row.package}<{row.since}"):
            getattr(holder, name)
        has_advice = hasattr(holder, "__path__") and row.package != "transformers"  # whose names get placeholders
        with pytest.raises(ImportError, match=f"{row.package}<{row.since}" if has_advice else name):
            exec(statement, {})


@from_5
def test_names_come_only_when_asked_for_and_go_with_revert(said):
    listed = dir(transformers)
    compatfix.apply()
    assert dir(transformers) == listed and "compatfix.legacy.restored.optimizer" not in sys.modules
    assert not hasattr(transformers, "NoSuchName") and importlib.util.find_spec("transformers.no_such") is None
    for _ in range(2):
        exec("from transformers import AdamW, deepspeed", {})
    assert len(said("imports names that transformers has removed")) == 1
    compatfix.revert()
    for statement in ("from transformers import AdamW", "import transformers.deepspeed"):
        with pytest.raises(ImportError):
            exec(statement, {})
    assert not hasattr(transformers.PreTrainedTokenizerBase, "encode_plus")


@from_5
def test_only_an_old_call_of_from_pretrained_gets_the_old_dtype(tmp_path, said):
    models.llama().bfloat16().save_pretrained(tmp_path)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).dtype
    compatfix.apply(only=["old-loading-arguments"])
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert load(tmp_path).dtype == stock and not said("")
    assert load(tmp_path, use_auth_token=False).dtype == torch.float32
    assert load(tmp_path, load_in_8bit=False, torch_dtype=torch.float16).dtype == torch.float16
    with pytest.raises(ImportError, match="bitsandbytes"):  # it reaches the quantizer
        load(tmp_path, load_in_4bit=True, bnb_4bit_quant_type="nf4")
    with pytest.raises(compatfix.OldArgumentError, match="use_flash_attention_2 and attn_implementation"):
        load(tmp_path, use_flash_attention_2=True, attn_implementation="eager")


@from_5
def test_an_old_token_is_not_saved_with_the_tokenizer(tmp_path):
    script_for_old_names.tokenizer().save_pretrained(tmp_path)
    compatfix.apply()
    transformers.AutoTokenizer.from_pretrained(tmp_path, use_auth_token="not-a-token").save_pretrained(tmp_path)
    assert "not-a-token" not in (tmp_path / "tokenizer_config.json").read_text()


@from_5
def test_a_model_keeps_its_own_keyword(tmp_path):
    class Own(transformers.LlamaForCausalLM):
        def __init__(self, config, load_in_8bit=False):
            super().__init__(config)
            self.asked = load_in_8bit

    models.llama().save_pretrained(tmp_path)
    compatfix.apply()
    assert Own.from_pretrained(tmp_path, load_in_8bit=True).asked is True


class Settings(transformers.PretrainedConfig):
    model_type = "old"


class Bare(transformers.PreTrainedModel):
    config_class = Settings

    def __init__(self, config):
        super().__init__(config)
        self.table, self.head = torch.nn.Embedding(4, 2), torch.nn.Linear(2, 4, bias=False)
        self.finish()

    def finish(self):
        self.init_weights()

    def _init_weights(self, module):
        pass

    def get_input_embeddings(self):
        return self.table

    def get_output_embeddings(self):
        return self.head


class Listed(Bare):
    _tied_weights_keys = ["head.weight"]

    def finish(self):
        self.post_init()


class TiesItself(Listed):
    def tie_weights(self):
        if self.config.tie_word_embeddings:
            self.head.weight = self.table.weight


@pytest.mark.parametrize("cls", [Bare, Listed, TiesItself])
def test_an_old_model_class_is_tied_as_it_was(cls, tmp_path):
    compatfix.apply()
    for options, tied in (({}, True), ({"tie_word_embeddings": False}, False)):
        model = cls(Settings(**options))
        model.save_pretrained(tmp_path, safe_serialization=cls is not Bare)
        loaded = cls.from_pretrained(tmp_path)
        assert (loaded.head.weight is loaded.table.weight) == tied
        assert all(map(torch.equal, loaded.parameters(), model.parameters()))
        assert b"compatfix" not in pickle.dumps(loaded)


@from_5
def test_a_model_in_todays_form_is_left_alone(said):
    class Untied(Bare):
        def finish(self):
            self.post_init()

    compatfix.apply(only=["old-model-classes"])
    model = Untied(Settings(tie_word_embeddings=True))
    assert model.head.weight is not model.table.weight and not said("")


@pytest.mark.on(transformers=("4.45.0",))
@pytest.mark.parametrize(("own_token", "generated"), [(None, 5), (3, 3)])
def test_generation_settings_on_the_config_count_as_in_transformers_4(own_token, generated, tmp_path):
    compatfix.apply()
    model = models.llama()
    model.config.forced_bos_token_id = 5
    if own_token:
        model.generation_config.forced_bos_token_id = own_token
    assert model.generate(torch.tensor([[4]]))[0, 1] == generated and model.config.forced_bos_token_id == 5
    model.save_pretrained(tmp_path)
    compatfix.revert()
    assert type(model).from_pretrained(tmp_path).generation_config.forced_bos_token_id == 5


@pytest.mark.on(transformers=("5.27.1",))
def test_a_composite_that_is_set_up_through_its_config_generates_before_and_after_saving(tmp_path):
    compatfix.apply()
    halves = (models.bert("Model").config for _ in range(2))
    model = transformers.EncoderDecoderModel(transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*halves))
    model.config.update({"decoder_start_token_id": 7, "pad_token_id": 0, "max_length": 6, "num_beams": 2})
    generated = model.eval().generate(torch.tensor([[4, 5]]))
    assert (generated[0, 0], generated.shape[1]) == (7, 6)
    model.save_pretrained(tmp_path)
    compatfix.revert()
    assert torch.equal(type(model).from_pretrained(tmp_path).generate(torch.tensor([[4, 5]])), generated)


@from_5
def test_an_own_models_temperature_is_not_taken_for_a_setting_of_generation(tmp_path):
    class Contrastive(transformers.LlamaForCausalLM):
        pass

    compatfix.apply()
    model = Contrastive(models.llama().config)
    model.config.temperature = 0.07
    with pytest.raises(ValueError, match="generation parameters"):
        model.save_pretrained(tmp_path)
    assert model.config.temperature == 0.07 != model.generation_config.temperature


def test_split_batches_splits_batches():
    import accelerate

    compatfix.apply()
    assert accelerate.Accelerator(cpu=True, split_batches=True).split_batches
    assert not accelerate.Accelerator(cpu=True).split_batches
