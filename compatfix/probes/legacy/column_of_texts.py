"""Tokenize a sequence that is not a list, as a column of datasets is."""

from __future__ import annotations

from collections import UserList

import transformers

from compatfix.probes import Finding, crashes
from compatfix.probes.kit import folders


def probe() -> Finding:
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=folders.byte_level_tokenizer()[0])
    return crashes(lambda: tokenizer(UserList(["hello", "world"])), "text input must", "it gives a batch")
