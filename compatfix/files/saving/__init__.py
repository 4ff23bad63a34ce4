"""The one wrapper of `save_pretrained`. A fix adds a stage to BEFORE or FILES.

A model's own method calls its config's, and a processor's calls its tokenizer's. Each such call is a `Save` of its own.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from compatfix.core.calls import Call
from compatfix.core.fix import Hook
from compatfix.core.gate import Stages
from compatfix.core.patching import Patcher


class Save(Call):
    """One call of `saved.save_pretrained`, where that is a model, adapter, config, tokenizer or processor."""

    is_finished = False

    def __init__(self, kind: Hook, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__(function, args, kwargs)
        self.kind, self.saved, self.outer = kind, args[0], current()  # the outer save is the one that this is part of
        self.notes: dict[str, Any] = {}  # by fix id: what its first stage leaves for its second
        self.added_files: list[str] = []  # a tokenizer's method returns these with its own

    @property
    def folder(self) -> Path:
        """Where it is saved."""
        return Path(self["save_directory"])


# The second runs once the files are written, and before `push_to_hub=True` uploads them.
BEFORE, FILES = Stages[Save]("before saving"), Stages[Save]("after saving")

_current: ContextVar[Save | None] = ContextVar("save", default=None)


def current() -> Save | None:
    """The innermost save that the calling code is part of."""
    return _current.get()


def _save_pretrained(kind: Hook, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    save = Save(kind, stock, args, kwargs)
    with save.cleanup:
        save.cleanup.callback(_current.reset, _current.set(save))
        BEFORE.run(kind, save)
        result = save.run()
        _finish(save)
        return (*result, *filter(os.path.isfile, save.added_files)) if isinstance(result, tuple) else result


def _finish(save: Save | None) -> None:
    if save and not save.is_finished:
        save.is_finished = True
        FILES.run(save.kind, save)


def _upload(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _finish(current())
    return stock(*args, **kwargs)


def _kind(module_name: str, class_name: str) -> Hook:
    def patch(patcher: Patcher, module: ModuleType) -> None:
        cls = getattr(module, class_name)
        patcher.wrap(cls, "save_pretrained", partial(_save_pretrained, kind), takes=("save_directory",))
        patcher.wrap(cls, "_upload_modified_files", _upload)

    kind = Hook(module_name, patch, "saving", when=(f"{module_name}:{class_name}.save_pretrained",))
    return kind


MODEL = _kind("transformers.modeling_utils", "PreTrainedModel")
ADAPTER = _kind("peft.peft_model", "PeftModel")
CONFIG = _kind("transformers.configuration_utils", "PretrainedConfig")
TOKENIZER = _kind("transformers.tokenization_utils_base", "PreTrainedTokenizerBase")
PROCESSOR = _kind("transformers.processing_utils", "ProcessorMixin")
