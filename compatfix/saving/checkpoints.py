"""The one wrapper of `Trainer._save_checkpoint`."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from compatfix.core.record import Hook
from compatfix.runtime.patching import Patcher
from compatfix.runtime.protocols import Trainer
from compatfix.runtime.stages import Call, Stages


@dataclass(eq=False)
class CheckpointSave(Call):
    """One call of `trainer._save_checkpoint(model, trial)`."""

    trainer: Trainer

    @property
    def folder(self) -> Path:
        """The checkpoint that it writes."""
        parent = self.trainer._get_output_dir(trial=self.argument(1, "trial"))
        return Path(parent, f"checkpoint-{self.trainer.state.global_step}")


BEFORE: Stages[CheckpointSave] = Stages(
    "old-method-overrides",  # drops the argument `metrics`
    "resume-cut-checkpoint",  # marks the folder as incomplete until trainer_state.json is written
    "rotation-order",  # decides what save_total_limit may delete at the end of the call
)

_in_progress: ContextVar[bool] = ContextVar("saving a checkpoint", default=False)


def in_progress() -> bool:
    """Whether the calling code saves part of a checkpoint."""
    return _in_progress.get()


def _save_checkpoint(stock: Callable[..., Any], trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
    save = CheckpointSave(HOOK, args, kwargs, trainer)
    with save.cleanup:
        save.cleanup.callback(_in_progress.reset, _in_progress.set(True))
        BEFORE.run(save)
        return stock(trainer, *save.args, **save.kwargs)


def _patch(patcher: Patcher, trainer_module: ModuleType) -> None:
    patcher.wrap(trainer_module.Trainer, "_save_checkpoint", _save_checkpoint, takes=("trial",))


HOOK = Hook("transformers.trainer", _patch)
