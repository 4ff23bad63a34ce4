"""A pretrained model and tokenizers, downloaded from the hub once (about 310 MB)."""

import pytest
import torch
import transformers

import compatfix
from compatfix.probes.kit import folders

pytestmark = pytest.mark.on(transformers=("5.27.1",))


def test_adding_tokens_to_flan_t5_keeps_the_earlier_tokens_logits_also_after_saving():
    compatfix.apply()
    tokenizer = transformers.AutoTokenizer.from_pretrained("google/flan-t5-small")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small")
    batch = tokenizer("Translate to German: Good morning.", text_target="Guten Morgen.", return_tensors="pt")
    with torch.no_grad():
        before = model(**batch).logits
        tokenizer.add_tokens([f"<new{number}>" for number in range(40)])
        model.resize_token_embeddings(len(tokenizer))
        folder = folders.saved(model)
        compatfix.revert()
        for one in (model, type(model).from_pretrained(folder)):
            after = one(**batch).logits
            assert after.shape[-1] == len(tokenizer) > before.shape[-1]
            assert torch.allclose(after[..., : before.shape[-1]], before, atol=1e-4)


@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "distilbert/distilgpt2"])
def test_a_tokenizer_whose_class_fits_its_file_is_as_before(name):
    stock = transformers.AutoTokenizer.from_pretrained(name).backend_tokenizer.to_str()
    compatfix.apply(strict=True)
    assert transformers.AutoTokenizer.from_pretrained(name).backend_tokenizer.to_str() == stock


def test_split_words_keep_their_spaces_and_numbers_stay_whole_in_smollm2():
    compatfix.apply(strict=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", add_prefix_space=True)
    for one in (tokenizer, transformers.AutoTokenizer.from_pretrained(folders.saved(tokenizer))):
        assert one.decode(one(["John", "is", "42"], is_split_into_words=True).input_ids) == " John is 42"
