"""Count the tests for a tensor in decoding one list of ids."""

from __future__ import annotations

from unittest import mock

import transformers
from transformers.utils import generic

from compatfix.probes import Finding
from compatfix.probes.kit import folders

_IDS = 100


def probe() -> Finding:
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=folders.byte_level_tokenizer()[0])
    with mock.patch.object(generic, "is_numpy_array", wraps=generic.is_numpy_array) as tests:
        tokenizer.decode(list(range(_IDS)))
    return Finding(tests.call_count >= _IDS, f"{tests.call_count} tests for an array in decoding {_IDS} ids")
