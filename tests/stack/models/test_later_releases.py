"""The newest release, with one open fault mended in the test's process. Its fix must then change and claim nothing."""

import importlib

import pytest
import torch
import transformers
from accelerate import Accelerator, data_loader

import compatfix
from compatfix.core import catalogue, messages
from compatfix.core.releases import NEWEST_TESTED

pytestmark = pytest.mark.on(transformers=(NEWEST_TESTED["transformers"],))
Model, Trainer = transformers.PreTrainedModel, transformers.Trainer


def around(owner, name, mended):
    stock = getattr(owner, name)

    def method(*args, **kwargs):
        return mended(stock, *args, **kwargs)

    method.__wrapped__ = stock
    setattr(owner, name, method)


def resize_untied_head():
    around(Model, "tie_weights", lambda stock, model, **given: stock(model, **{**given, "recompute_mapping": False}))


def own_model_buffers():
    stock = Model.get_init_context.__func__

    def contexts(cls, *args):
        return [one for one in stock(cls, *args) if not isinstance(one, torch.device)]

    Model.get_init_context = classmethod(contexts)
    around(Model, "_move_missing_keys_from_meta_to_device", lambda *args: None)


own_model_parameters = own_model_buffers


def own_model_init():
    def initialize(stock, model, module, *args):
        if not all(getattr(one, "_is_hf_initialized", False) for one in module.parameters(recurse=False)):
            stock(model, module, *args)

    around(Model, "_initialize_weights", initialize)


def rope_settings():
    def scale(config, value):
        config.rope_parameters = {**config.rope_parameters, **value}

    def assign(config, name, value):
        if name == "rope_theta" and vars(config).get("rope_parameters"):
            config.rope_parameters["rope_theta"] = value
        object.__setattr__(config, name, value)

    class Later:
        __setattr__ = assign

    base = transformers.PreTrainedConfig
    base.rope_scaling = property(base.rope_scaling.fget, scale)
    base.__bases__ = (*base.__bases__, Later)


def checkpointing_frozen_inputs():
    def enable(stock, model, **options):
        stock(model, **options)
        model.vit.embeddings.register_forward_hook(lambda module, args, output: output.requires_grad_())

    around(Model, "gradient_checkpointing_enable", enable)


def tokenizer_pipeline():
    def load(stock, tokenizer, *args, **kwargs):
        stock(tokenizer, *args, **kwargs)
        tokenizer._tokenizer = type(tokenizer._tokenizer).from_file(f"{tokenizer.name_or_path}/tokenizer.json")

    around(transformers.TokenizersBackend, "__init__", load)


def prediction_order():
    around(Trainer, "_get_eval_sampler", lambda stock, trainer, rows: torch.utils.data.SequentialSampler(rows))


def stale_eval_set():
    def loader(stock, trainer, eval_dataset=None):
        vars(trainer).get("_eval_dataloaders", {}).clear()
        return stock(trainer, eval_dataset)

    around(Trainer, "get_eval_dataloader", loader)


def sampler_epoch():
    data_loader.BatchSamplerShard.set_epoch = lambda shard, epoch: shard.batch_sampler.set_epoch(epoch)


def eos_as_padding():
    def collate(stock, collator, examples):
        batch = stock(collator, examples)
        return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    around(transformers.DataCollatorForLanguageModeling, "torch_call", collate)


def collator_labels():
    def collate(stock, collator, examples):
        return {**stock(collator, examples), "labels": torch.tensor([row["labels"] for row in examples])}

    around(transformers.DataCollatorForLanguageModeling, "torch_call", collate)


def nested_labels():
    Accelerator.gather_for_metrics = lambda accelerator, data, use_gather_object=False: data


def seq2seq_rows():
    transformers.Seq2SeqTrainer.predict = lambda trainer, rows: Trainer.predict(trainer, rows)
    transformers.Seq2SeqTrainer.prediction_step = Trainer.prediction_step


def compiled_names():
    def save(stock, model, folder, state_dict=None, **options):
        tensors = {name.replace("_orig_mod.", ""): one for name, one in (state_dict or model.state_dict()).items()}
        stock(model, folder, state_dict=tensors, **options)

    around(Model, "save_pretrained", save)


MENDS = """
    resize_untied_head own_model_buffers own_model_parameters own_model_init rope_settings checkpointing_frozen_inputs
    tokenizer_pipeline prediction_order stale_eval_set sampler_epoch eos_as_padding collator_labels nested_labels
    seq2seq_rows compiled_names
"""


@pytest.mark.parametrize("name", MENDS.split())
def test_a_fault_that_upstream_has_mended_is_left_alone(name):
    def acted(one, *words):
        assert one != fix_id, "the fix claims to have changed the outcome"

    fix_id = name.replace("_", "-")
    globals()[name]()
    messages.acted = acted
    compatfix.apply(only=[fix_id], strict=True)
    finding = importlib.import_module(catalogue.PROBES[fix_id]).probe()
    assert not finding.broken, finding.measured
