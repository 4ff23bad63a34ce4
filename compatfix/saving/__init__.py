"""The one wrapper of `save_pretrained`. A fix adds a stage to one of the phases below.

A model's own method calls its config's, and a processor's calls its tokenizer's. Each such call is a `Save` of its own.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from compatfix.core.record import Hook
from compatfix.runtime.patching import Patcher
from compatfix.runtime.stages import Call, Stages


@dataclass(eq=False)
class Save(Call):
    """One call of `saved.save_pretrained`."""

    saved: Any  # the model, adapter, config, tokenizer or processor
    notes: dict[str, Any] = field(default_factory=dict)  # by fix id: what its first stage leaves for its second
    added_files: list[str] = field(default_factory=list)  # a tokenizer's method returns these with its own
    is_finished: bool = False
    outer: Save | None = None  # the save that this one is part of

    @property
    def folder(self) -> Path:
        """Where it is saved."""
        return Path(self.argument(0, "save_directory"))


BEFORE: Stages[Save] = Stages(
    "old-generation-settings",  # moves them off the config, which upstream would refuse
    "newer-files",  # turns rope_parameters into the attributes of transformers 4
    "old-adapter-state-dict",  # so that every later stage sees all of the model's tensors
    "compiled-names",  # takes torch.compile's wrappers out, so every later stage sees the model's own names
    "saved-untied-head",
    "adapter-keys",
    "older-spellings",  # reads the tokenizer.json that is about to be replaced
)
# Once the files are written, and before `push_to_hub=True` uploads them.
FILES: Stages[Save] = Stages(
    "old-tokenizer-classes",  # puts add_bos_token and add_eos_token back into tokenizer_config.json
    "adapter-omissions",  # lists the added modules in adapter_config.json
    "older-spellings",
)

_current: ContextVar[Save | None] = ContextVar("save", default=None)


def current() -> Save | None:
    """The innermost save that the calling code is part of."""
    return _current.get()


def _save_pretrained(kind: Hook, stock: Callable[..., Any], saved: Any, /, *args: Any, **kwargs: Any) -> Any:
    save = Save(kind, args, kwargs, saved, outer=current())
    with save.cleanup:
        save.cleanup.callback(_current.reset, _current.set(save))
        BEFORE.run(save)
        result = stock(saved, *save.args, **save.kwargs)
        _finish(save)
        return (*result, *filter(os.path.isfile, save.added_files)) if isinstance(result, tuple) else result


def _finish(save: Save | None) -> None:
    if save and not save.is_finished:
        save.is_finished = True
        FILES.run(save)


def _upload(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _finish(current())
    return stock(*args, **kwargs)


def _kind(module_name: str, class_name: str) -> Hook:
    def patch(patcher: Patcher, module: ModuleType) -> None:
        cls = getattr(module, class_name)
        patcher.wrap(cls, "save_pretrained", partial(_save_pretrained, kind), takes=("save_directory",))
        patcher.wrap(cls, "_upload_modified_files", _upload)

    kind = Hook(module_name, patch)
    return kind


MODEL = _kind("transformers.modeling_utils", "PreTrainedModel")
ADAPTER = _kind("peft.peft_model", "PeftModel")
CONFIG = _kind("transformers.configuration_utils", "PretrainedConfig")
TOKENIZER = _kind("transformers.tokenization_utils_base", "PreTrainedTokenizerBase")
PROCESSOR = _kind("transformers.processing_utils", "ProcessorMixin")
