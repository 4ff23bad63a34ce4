"""Gives the common tests in transformers' source distribution something to test. It is copied beside them."""

import unittest

import pytest
import torch
import transformers
from tests.test_configuration_common import ConfigTester
from tests.test_modeling_common import ModelTesterMixin
from tests.test_tokenization_common import TokenizerTesterMixin

NEEDS_THE_HUB = ("edgetam", "edgetam_vision_model")
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256}


def with_yarn(cls):
    def make(**settings):
        config = cls(**settings)
        rope = getattr(config.get_text_config(), "rope_parameters", None)
        if not rope:
            pytest.skip("it has no rotary embedding")
        rope.get("full_attention", rope).update(YARN)
        return config

    make.from_pretrained = cls.from_pretrained
    return make


@pytest.mark.parametrize("yarn", [False, True], ids=["plain", "yarn"])
@pytest.mark.parametrize("model_type", sorted({*transformers.CONFIG_MAPPING.keys()} - {*NEEDS_THE_HUB}))
def test_config(model_type, yarn):
    cls = transformers.CONFIG_MAPPING[model_type]
    ConfigTester(unittest.TestCase(), with_yarn(cls) if yarn else cls).create_and_test_config_from_and_save_pretrained()


class Tiny:
    """What the mixin calls a model tester."""

    batch_size, seq_length, is_training, num_labels, num_choices = 3, 6, True, 2, 2
    type_sequence_label_size = 2
    sizes = {"vocab_size": 80, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}

    def __init__(self, model_type, **settings):
        self.model_type, self.settings = model_type, {**self.sizes, "num_attention_heads": 2, **settings}
        vars(self).update(self.settings)

    def get_config(self):
        return transformers.AutoConfig.for_model(self.model_type, pad_token_id=1, **self.settings)

    def prepare_config_and_inputs_for_common(self):
        shape = self.batch_size, self.seq_length
        inputs = {"input_ids": torch.randint(4, self.vocab_size, shape), "attention_mask": torch.ones(shape).long()}
        return self.get_config(), inputs


class TestQwen2(ModelTesterMixin, unittest.TestCase):
    all_model_classes = (transformers.Qwen2Model, transformers.Qwen2ForCausalLM)
    model_tester = Tiny("qwen2", num_key_value_heads=1, max_position_embeddings=64)


class TestRoberta(ModelTesterMixin, unittest.TestCase):
    all_model_classes = (transformers.RobertaForMaskedLM, transformers.RobertaForSequenceClassification)
    model_tester = Tiny("roberta")


class TestOlmoe(ModelTesterMixin, unittest.TestCase):
    all_model_classes = (transformers.OlmoeModel, transformers.OlmoeForCausalLM)
    model_tester = Tiny("olmoe", num_experts=2, num_experts_per_tok=2, eos_token_id=2, max_position_embeddings=64)


class TestWordPieceTokenizer(TokenizerTesterMixin, unittest.TestCase):
    tokenizer_class, from_pretrained_id = transformers.BertTokenizer, "google-bert/bert-base-cased"


class TestBytePairTokenizer(TokenizerTesterMixin, unittest.TestCase):
    tokenizer_class, from_pretrained_id = transformers.RobertaTokenizer, "FacebookAI/roberta-base"


class TestUnigramTokenizer(TokenizerTesterMixin, unittest.TestCase):
    tokenizer_class, from_pretrained_id = transformers.T5Tokenizer, "google-t5/t5-small"
