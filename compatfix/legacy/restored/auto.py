"""`AutoModelWithLMHead`, which chose among the three kinds of language model."""

from __future__ import annotations

from typing import Any

import transformers

from compatfix.core.protocols import Module

_PLACE = ("cache_dir", "revision", "subfolder", "token", "local_files_only", "trust_remote_code")


class AutoModelWithLMHead:
    """An encoder-decoder if the architecture has one, else a masked language model, else a causal one."""

    @staticmethod
    def _kind(config: Any) -> Any:
        kinds = (transformers.AutoModelForSeq2SeqLM, transformers.AutoModelForMaskedLM)
        return next((kind for kind in kinds if type(config) in kind._model_mapping), transformers.AutoModelForCausalLM)

    @classmethod
    def from_config(cls, config: Any, **options: Any) -> Module:
        """With random weights."""
        return cls._kind(config).from_config(config, **options)  # type: ignore[no-any-return]

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str, *args: Any, **options: Any) -> Module:
        """As that class loads it."""
        place = {name: options[name] for name in _PLACE if name in options}
        config = options.get("config") or transformers.AutoConfig.from_pretrained(
            pretrained_model_name_or_path, **place
        )
        return cls._kind(config).from_pretrained(pretrained_model_name_or_path, *args, **options)  # type: ignore[no-any-return]
