"""Load Whisper's fast tokenizer with a language."""

from __future__ import annotations

import transformers

from compatfix.probes import Finding
from compatfix.probes.kit import folders


def whisper_folder() -> str:
    core, folder = folders.byte_level_tokenizer()
    names = ("endoftext", "startoftranscript", "en", "zh", "translate", "transcribe", "notimestamps")
    core.add_special_tokens([f"<|{name}|>" for name in names])
    core.save(f"{folder}/tokenizer.json")
    return folder


def probe() -> Finding:
    tokenizer = transformers.WhisperTokenizerFast.from_pretrained(
        whisper_folder(), language="chinese", task="transcribe"
    )
    tokens = tokenizer.convert_ids_to_tokens(tokenizer.encode("hello"))
    return Finding("<|zh|>" not in tokens, f"the labels are {tokens}")
