"""Reads a checkpoint folder into plain facts. Resuming, rotation and doctor all use this one verdict on it."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from compatfix.files.formats import json_files, weight_files

STATE = "trainer_state.json"  # Trainer writes it last
INCOMPLETE = ".incomplete"  # an empty file that lies in a checkpoint only until STATE is written

WHOLE, WEIGHTS_ONLY, CUT, UNKNOWN = "whole", "weights only", "a cut save", "unknown"

_NAME = re.compile(r"checkpoint-(\d{1,18})")
_RANDOM_STATES = "rng_state*.pth"
_BEFORE_THE_WEIGHTS = ("config.json", "generation_config.json", _RANDOM_STATES)  # the last by other ranks
_OF_A_RUN = ("optimizer.pt", "scheduler.pt", "scaler.pt", _RANDOM_STATES)
_ADAPTER = ("adapter_model.safetensors", "adapter_model.bin")
_MODEL = ("model.safetensors", "pytorch_model.bin")
_WEIGHTS = (*_MODEL, *(f"{name}.index.json" for name in _MODEL), *_ADAPTER, *(f"*/{name}" for name in _ADAPTER))


class Checkpoint(NamedTuple):
    """A folder and its verdict. Only proof makes it CUT; `reason` says what is wrong with one that is not WHOLE."""

    path: str
    verdict: str
    reason: str = ""
    # It cannot be resumed, but the user may have stripped a finished save. So it is not deleted early, and no run
    # starts anew over it.
    may_be_finished: bool = False

    @property
    def name(self) -> str:
        """Without its parent folders."""
        return os.path.basename(os.path.normpath(self.path))

    @property
    def step(self) -> int | None:
        """The step in its name."""
        return step_of(self.path)


class Progress(NamedTuple):
    """What trainer_state.json says of how far the run had come."""

    step: int
    epoch: float
    max_steps: int
    batch_size: int | None
    is_stream: bool


class Contents(NamedTuple):
    """`adapters` has each named adapter's folder. `has_plain_names` is false if the keys hold torch.compile's."""

    adapters: dict[str, str]
    has_plain_names: bool
    progress: Progress | None


def step_of(path: str | os.PathLike[str]) -> int | None:
    """The step in the name of a folder that Trainer named."""
    found = _NAME.fullmatch(os.path.basename(os.path.normpath(path)))
    return int(found[1]) if found else None


def newest_first(output_dir: str | os.PathLike[str]) -> list[str]:
    """The paths of the checkpoints in an output folder."""
    names = os.listdir(output_dir) if os.path.isdir(output_dir) else []
    paths = [os.path.join(output_dir, name) for name in names if step_of(name) is not None]
    return sorted(filter(os.path.isdir, paths), key=lambda path: step_of(path) or 0, reverse=True)


def judge(path: str) -> Checkpoint:
    """Only the ends of the files are read, and nothing is unpickled."""
    folder = Path(path)

    def has(*patterns: str) -> bool:
        return any(any(folder.glob(pattern)) for pattern in patterns)

    patterns = ("*.safetensors", "*/adapter_model.*", "pytorch_model*.bin", "adapter_model.bin", *_OF_A_RUN)
    for file in (file for pattern in patterns for file in sorted(folder.glob(pattern))):
        if file.is_file() and not weight_files.is_complete(file):
            # Trainer's state comes last, so a save that has it was finished, and lost part of a file later.
            is_later = has(STATE) and _is_json(folder / STATE) and any(map(file.match, _OF_A_RUN))
            return Checkpoint(path, CUT, f"its {file.name} is truncated", is_later)
    if has(STATE):
        return (
            Checkpoint(path, WHOLE) if _is_json(folder / STATE) else Checkpoint(path, CUT, f"its {STATE} is truncated")
        )
    holds_nothing = all(any(map(file.match, _BEFORE_THE_WEIGHTS)) for file in folder.iterdir())
    # Trainer writes its arguments, the optimizer, the scheduler, the random state and its own state, in that order.
    # Older hand-written loops end with the scheduler, so a folder that does the same proves nothing.
    is_trainers = has("training_args.bin") and has("optimizer.pt")
    was_interrupted = is_trainers and (has(_RANDOM_STATES) or not has("scheduler.pt"))
    if has(INCOMPLETE) or holds_nothing or was_interrupted:
        lacks_only_state = has(_RANDOM_STATES) and not has(INCOMPLETE)
        return Checkpoint(path, CUT, "its save did not finish", lacks_only_state)
    verdict = WEIGHTS_ONLY if has(*_WEIGHTS) and not has(*_OF_A_RUN) else UNKNOWN
    return Checkpoint(path, verdict, f"it has no {STATE}")


def _is_json(file: Path) -> bool:
    with file.open("rb") as stream:
        stream.seek(max(file.stat().st_size - 8, 0))
        if stream.read().rstrip().endswith(b"\n}"):  # only the outermost brace is not indented
            return True
    try:
        json.loads(file.read_bytes())
    except (ValueError, RecursionError):
        return False
    return True


def contents(path: str) -> Contents:
    """What a plan needs of a folder that is to be loaded. What cannot be read is left for Trainer to fail on."""
    folder = Path(path)
    is_cut = folder.is_dir() and judge(path).verdict == CUT
    adapters = {file.parent.name: str(file.parent) for name in _ADAPTER for file in folder.glob(f"*/{name}")}
    if adapters and any((folder / name).is_file() for name in _ADAPTER):
        adapters["default"] = path
    names = None if is_cut else weight_files.names(folder)
    plain = any(folder.glob("*config.json")) if names is None else not any("_orig_mod" in name for name in names)
    state = json_files.read(folder / STATE) if (folder / STATE).is_file() and not is_cut else {}
    if not state.get("epoch"):
        return Contents(adapters, plain, None)
    numbers = state["global_step"], state["epoch"], state["max_steps"], state.get("train_batch_size")
    return Contents(adapters, plain, Progress(*numbers, is_stream=state["num_train_epochs"] >= 2**62))
