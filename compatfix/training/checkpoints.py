"""The one wrapper of `Trainer._save_checkpoint`."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from compatfix.core import gate
from compatfix.core.calls import Call
from compatfix.core.gate import Stages


class CheckpointSave(Call):
    """One call of `trainer._save_checkpoint(model, trial)`."""

    @property
    def folder(self) -> Path:
        """The checkpoint that it writes."""
        return Path(self.instance._get_output_dir(trial=self["trial"]), f"checkpoint-{self.instance.state.global_step}")


BEFORE = Stages[CheckpointSave]("before a checkpoint")

_in_progress: ContextVar[bool] = ContextVar("saving a checkpoint", default=False)


def in_progress() -> bool:
    """Whether the calling code saves part of a checkpoint."""
    return _in_progress.get()


def _save_checkpoint(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    save = CheckpointSave(stock, args, kwargs)
    with save.cleanup:
        save.cleanup.callback(_in_progress.reset, _in_progress.set(True))
        BEFORE.run(HOOK, save)
        return save.run()


HOOK = gate.around("transformers.trainer:Trainer._save_checkpoint", _save_checkpoint, "checkpoints", takes=("trial",))
