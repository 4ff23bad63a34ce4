"""Make BERT's tokenizer from a file by its keyword."""

from __future__ import annotations

import tempfile
from pathlib import Path

import transformers

from compatfix.probes import Finding


def probe() -> Finding:
    file = Path(tempfile.mkdtemp(), "vocab.txt")
    file.write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nriver\n")
    tokens = transformers.BertTokenizerFast(vocab_file=str(file)).tokenize("river")
    return Finding(tokens != ["river"], f"'river' becomes {tokens}")
