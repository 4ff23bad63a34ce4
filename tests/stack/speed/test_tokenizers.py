"""Decoding and `len(tokenizer)` give the unpatched results, and leave the tokenizer as it was."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models

import compatfix
from compatfix.probes.kit import folders

counted_slowly = pytest.mark.on(transformers=(None, "5.16.0"))
WORDS = [f"w{number}" for number in range(300)]


def fast(cls=transformers.PreTrainedTokenizerFast):
    return cls(tokenizer_object=folders.byte_level_tokenizer()[0], eos_token="</s>")


def word_level(words):
    return models.WordLevel({word: index for index, word in enumerate(words)}, unk_token=words[0])


@pytest.mark.on(transformers=(None, "4.51.0"))
def test_decoding_gives_the_same_text_and_a_subclass_the_same_ids():
    given_ids = []

    class Own(transformers.PreTrainedTokenizerFast):
        def _decode(self, token_ids, **options):
            given_ids.append(repr(token_ids))
            if isinstance(token_ids, list):
                token_ids.append(2)  # which must not reach the caller's list
            return super()._decode(token_ids, **options)

    tokenizer, ids = fast(Own), [70, 2, 260, 71]
    forms = [ids, tuple(ids), [], 70, np.array(ids), torch.tensor(ids), list(np.array(ids)), [70, torch.tensor(71)]]

    def decoded():
        given_ids.clear()
        return [tokenizer.decode(one, skip_special_tokens=skip) for one in forms for skip in (False, True)], given_ids[
            :
        ]

    unpatched = decoded()
    compatfix.apply(only=["slow-decoding"], strict=True)
    assert decoded() == unpatched
    assert ids == [70, 2, 260, 71]


CHANGES = {
    "add": lambda tokenizer, word: tokenizer.add_tokens([word]),
    "add a special token": lambda tokenizer, word: tokenizer.add_special_tokens({"pad_token": word}),
    "add to the backend": lambda tokenizer, word: tokenizer.backend_tokenizer.add_tokens([word]),
    "a model of the same size": lambda tokenizer, word: setattr(
        tokenizer.backend_tokenizer,
        "model",
        word_level([f"{word}!", *WORDS[1:]] if word in WORDS else [word, *WORDS[1:]]),
    ),
    "a model with a piece twice": lambda tokenizer, word: setattr(
        tokenizer.backend_tokenizer, "model", models.Unigram([(one, -1.0) for one in ["w1", *WORDS[1:]]], 0, False)
    ),
    "train": lambda tokenizer, word: tokenizer.backend_tokenizer.train_from_iterator([word, *WORDS]),
    "another backend": lambda tokenizer, word: setattr(tokenizer, "_tokenizer", Tokenizer(word_level([word, *WORDS]))),
}


@counted_slowly
def test_the_length_follows_every_change_of_the_vocabulary():
    compatfix.apply(only=["tokenizer-length"], strict=True)
    original = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(word_level(WORDS)))

    @settings(max_examples=60, deadline=None, derandomize=True, database=None)
    @given(st.lists(st.tuples(st.sampled_from(sorted(CHANGES)), st.sampled_from(["w0", "w7", "x", "y"])), max_size=6))
    def check(changes):
        tokenizer = copy.deepcopy(original)
        assert len(tokenizer) == len(WORDS)
        for change, word in changes:
            CHANGES[change](tokenizer, word)
            assert len(tokenizer) == len(tokenizer) == tokenizer.backend_tokenizer.get_vocab_size()

    check()


@counted_slowly
def test_counting_neither_changes_the_pickle_nor_keeps_the_tokenizer_alive():
    tokenizer = fast()
    length, pickled = len(tokenizer), pickle.dumps(tokenizer)
    compatfix.apply(only=["tokenizer-length"], strict=True)
    assert (len(tokenizer), pickle.dumps(tokenizer)) == (length, pickled)
    alive = weakref.ref(tokenizer)
    del tokenizer
    gc.collect()
    assert alive() is None


@counted_slowly
@pytest.mark.on(datasets=())
def test_the_cache_of_datasets_sees_the_same_tokenizer():
    from datasets.fingerprint import Hasher

    tokenizer = fast()
    before = len(tokenizer), Hasher.hash(tokenizer)
    compatfix.apply(only=["tokenizer-length", "slow-decoding"], strict=True)
    assert (len(tokenizer), Hasher.hash(tokenizer)) == before


@counted_slowly
def test_an_unhashable_subclass_with_many_added_tokens_keeps_its_own_length():
    class Own(transformers.PreTrainedTokenizerFast):
        __hash__ = None

        def __len__(self):
            return super().__len__() + 1

    tokenizer = fast(Own)
    length = len(tokenizer)
    compatfix.apply(only=["tokenizer-length"], strict=True)
    for added in (0, 100, 200):
        tokenizer.add_tokens(WORDS[:added])
        assert len(tokenizer) == length + added
