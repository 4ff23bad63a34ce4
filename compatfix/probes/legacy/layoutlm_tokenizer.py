"""Ask whether BERT's tokenizer is LayoutLM's."""

from __future__ import annotations

import transformers

from compatfix.probes import Finding


def probe() -> Finding:
    is_same = issubclass(transformers.BertTokenizerFast, transformers.LayoutLMTokenizerFast)
    return Finding(is_same, f"BERT's tokenizer is {'also' if is_same else 'not'} LayoutLM's")
