"""Count the page faults of `len(tokenizer)`. The copy is made in Rust, where only the memory that it fills shows."""

from __future__ import annotations

import sys

import psutil
import tokenizers
import transformers

from compatfix.probes import Finding

_BYTES = 40 * 2**20  # glibc maps a block of over 32 MiB afresh, and does not keep it for the next copy
_LARGEST_PAGE = 2 * 2**20


def _page_faults() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().num_page_faults)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def probe() -> Finding:
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()))
    tokenizer.backend_tokenizer.model = tokenizers.models.WordLevel({"a": 0, "b" * _BYTES: 1}, unk_token="a")
    faults = []
    for _ in range(3):
        before = _page_faults()
        len(tokenizer)
        faults.append(_page_faults() - before)
    copied = min(faults) >= _BYTES // _LARGEST_PAGE // 2
    return Finding(copied, f"a repeated len() of a {_BYTES >> 20} MiB vocabulary touches {min(faults)} new pages")
