"""What is saved loads, without compatfix, as the model that was trained."""

import copy
import functools

import pytest
import torch
import transformers

import compatfix
from compatfix.files.formats import weight_files
from compatfix.probes.kit import data, folders, models, training
from compatfix.probes.models.unsaved_tensors import Counting

pytestmark = pytest.mark.on(transformers=("4.38.0",))
takes_parts = pytest.mark.on(accelerate=("1.16.0",))  # with some earlier ones, Trainer refuses such a model
BATCH = data.collate(data.tokens(2))
SAVING = {"save_strategy": "steps", "save_steps": 2, "optim": "sgd", "learning_rate": 0.5, "save_only_model": False}
FAMILIES = "T5 MT5 UMT5 LongT5 Bart MBart Pegasus M2M100 Marian Blenderbot Whisper"
T5 = {"d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
SIZES = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
BART = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in SIZES.items()}


def with_own_head(family, sizes):
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = getattr(transformers, f"{family}Config")(
        vocab_size=data.WORDS, d_model=8, tie_word_embeddings=True, **sizes, **ids
    )
    model = models.build("MarianMTModel" if family == "Marian" else f"{family}ForConditionalGeneration", config)
    model.get_output_embeddings().weight = torch.nn.Parameter(torch.randn(data.WORDS, 8))
    return model.eval()


@pytest.mark.parametrize("family", FAMILIES.split())
def test_an_encoder_decoder_with_a_head_of_its_own_loads_as_it_was(family):
    compatfix.apply(strict=True)
    sounds = {"num_mel_bins": 2, "max_source_positions": 2} if family == "Whisper" else {}
    model = with_own_head(family, T5 if "T5" in family else {**BART, **sounds})
    batch = {"input_features": torch.randn(2, 2, 4), "labels": BATCH["labels"]} if sounds else BATCH
    wanted, folder = model(**batch).logits, folders.saved(model)
    compatfix.revert()
    for one in (model, type(model).from_pretrained(folder)):
        assert torch.allclose(one(**batch).logits, wanted, atol=1e-5)


def resumed(make, patched_first=True, patched_then=True):
    """An unbroken run's model, that of a run resumed from its middle, and the folder."""
    runs = []
    for patched in (patched_first, patched_then):
        compatfix.apply(strict=True) if patched else compatfix.revert()
        runs.append(training.trainer_for(make(), data.tokens(8), max_steps=4, **SAVING))
        middle = f"{runs[0].args.output_dir}/checkpoint-2"
        runs[-1].train(training.without_rng_state(middle) if len(runs) > 1 else None)
    return runs[0].model, runs[1].model, runs[0].args.output_dir


def test_t5_with_a_head_of_its_own_resumes_as_it_was():
    whole, rest, _ = resumed(lambda: with_own_head("T5", {**T5, "dropout_rate": 0.0}))
    assert not folders.changed(whole, rest)


def wrapped(module):
    """Compiled, but never traced, which would only take time."""
    compiled = torch.compile(module, backend="eager")
    compiled.forward = module.forward
    return compiled


def by_layer():
    model = models.llama()
    model.model.layers[0] = wrapped(model.model.layers[0])
    return model


@pytest.mark.parametrize(
    "make", [lambda: wrapped(models.llama()), pytest.param(by_layer, marks=takes_parts)], ids=["whole", "by-layer"]
)
def test_a_compiled_models_checkpoints_load_afresh_and_resume(make):
    whole, rest, folder = resumed(make)
    compatfix.revert()
    loaded = transformers.LlamaForCausalLM.from_pretrained(f"{folder}/checkpoint-4")
    assert torch.allclose(loaded(**BATCH).logits, whole(**BATCH).logits) and not folders.changed(whole, rest)
    assert any("_orig_mod" in name for name in whole.state_dict())


@takes_parts
def test_a_compiled_models_checkpoint_from_before_apply_still_resumes():
    whole, rest, folder = resumed(by_layer, patched_first=False)
    assert any("_orig_mod" in name for name in weight_files.names(f"{folder}/checkpoint-2"))
    assert all(torch.allclose(*pair, atol=1e-6) for pair in zip(whole.parameters(), rest.parameters()))


def test_the_first_save_names_a_changed_buffer_that_is_not_persistent(said):
    class Listening(transformers.TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            heard.append(bool(said("changed tally")))

    compatfix.apply(strict=True)
    heard = []
    training.trainer_for(Counting(), data.tokens(8), parts={"callbacks": [Listening()]}, max_steps=4, **SAVING).train()
    assert heard == [True, True]


@pytest.mark.parametrize("frozen", [False, True])
def test_a_weight_that_the_files_lack_is_named_if_it_was_trained(frozen, said):
    compatfix.apply(strict=True)
    model = models.llama()
    model._keys_to_ignore_on_save = ["model.norm.weight"]
    model.model.norm.requires_grad_(not frozen)
    training.trainer_for(model, data.tokens(4), max_steps=2, **SAVING).train()
    assert bool(said("changed model.norm.weight")) != frozen


@pytest.mark.parametrize("make", [models.gpt2, models.mixtral, functools.partial(models.bert, "ForMaskedLM")])
def test_tied_renamed_and_split_weights_are_not_taken_for_missing(make, said):
    compatfix.apply(strict=True)
    model = make()
    start = copy.deepcopy(model)
    training.trainer_for(model, data.tokens(4), max_steps=2, **SAVING).train()
    assert folders.changed(start, model) and not said("files lack")


def test_training_keeps_the_ids_that_the_tokenizer_lacks_and_takes_the_others():
    def ids():
        model = models.llama(bos_token_id=1, eos_token_id=7)
        parts = {"processing_class" if transformers.__version__ > "4.46" else "tokenizer": tokenizer}
        training.trainer_for(model, data.tokens(2), parts=parts, max_steps=1).train()
        return model.config.bos_token_id, model.config.pad_token_id, model.config.eos_token_id

    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=folders.byte_level_tokenizer()[0], eos_token="</s>"
    )
    stock = ids()
    compatfix.apply(strict=True)
    assert ids() == (1, 0, stock[2])
