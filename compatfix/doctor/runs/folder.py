"""What an output folder or a checkpoint holds. Of its checkpoints only the last is opened."""

from __future__ import annotations

import glob
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from compatfix import record
from compatfix.doctor.runs import pickled
from compatfix.doctor.sources import documents, files
from compatfix.doctor.sources.files import BadInput, File
from compatfix.errors import CompatfixError
from compatfix.record import reading

ARGUMENTS, STATE, CONFIG, ADAPTER = "training_args.bin", "trainer_state.json", "config.json", "adapter_config.json"
MAX_JSON = 128 * 2**20  # a log of a million steps

_CHECKPOINT = re.compile(r"checkpoint-(\d{1,18})")
_LFS_POINTER = b"version https://git-lfs"


@dataclass
class Folder:
    """The parsed files. One that is missing is empty."""

    path: str
    names: set[str]
    is_checkpoint: bool = False
    arguments: pickled.Instance = field(default_factory=pickled.Instance)
    state: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    adapter: dict[str, Any] = field(default_factory=dict)
    tokenizer: dict[str, Any] = field(default_factory=dict)
    record: dict[str, Any] = field(default_factory=dict)
    card: File = File("", "")
    remarks: list[str] = field(default_factory=list)


def _names(path: str) -> set[str]:
    try:
        return set(os.listdir(path))
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error


def is_run(path: str) -> bool:
    """Whether Trainer wrote this folder. A config or a model card beside code belongs to a project."""
    names = _names(path)
    if names & {ARGUMENTS, STATE, ADAPTER, record.NAME} or _last_checkpoint(path, names):
        return True
    if any(name.lower().endswith((".py", ".ipynb")) for name in names):
        return False
    for name, sign in ((CONFIG, '"model_type"'), ("README.md", "Framework versions")):
        with suppress(BadInput):
            if os.path.isfile(place := os.path.join(path, name)) and sign in files.read(place).text:
                return True
    return False


def _last_checkpoint(path: str, names: set[str]) -> str | None:
    """One that a crash or a full disk left without its state is passed over."""
    steps = sorted(((int(one[1]), one[0]) for one in map(_CHECKPOINT.fullmatch, names) if one), reverse=True)
    places = [os.path.join(path, name) for _, name in steps]
    for wanted in ((STATE,), (ARGUMENTS, CONFIG, ADAPTER)):
        for place in places:
            if any((found := _find(name, [place])) and os.path.getsize(found) for name in wanted):
                return place
    return None


def read(path: str) -> Folder:
    """Each file is the folder's own, or else its last checkpoint's."""
    names = _names(path)
    last = _last_checkpoint(path, names)
    is_checkpoint = bool(_CHECKPOINT.fullmatch(os.path.basename(os.path.abspath(path))))
    folder = Folder(path, names | _names(last) if last else names, is_checkpoint)
    places = [path, last] if last else [path]
    states = [_json(_find(STATE, [place])) for place in places]
    if last and states[0] and step_of(states[1]) > step_of(states[0]):  # training went on after the folder was saved
        places.reverse()
        states.reverse()
    folder.state = states[0] or states[-1]
    folder.config, folder.adapter = _json(_find(CONFIG, places)), _json(_find(ADAPTER, places))
    folder.config = folder.config or _base_config(folder.adapter)
    folder.tokenizer = _json(_find("tokenizer_config.json", places))
    if place := _find(ARGUMENTS, places):
        data = files.read_bytes(place)
        if data.startswith(_LFS_POINTER):
            folder.remarks.append(f"{ARGUMENTS} is only a pointer of Git LFS; `git lfs pull` fetches the file")
        else:
            folder.arguments = pickled.arguments(data, place)
    if place := _find(record.NAME, places):
        try:
            folder.record = reading.read(Path(place))
        except (OSError, CompatfixError) as error:
            raise BadInput(f"{os.path.dirname(place)}: {error}") from error
    # Trainer writes its card only to the output folder. The one in a checkpoint is PEFT's.
    cards = [_find("README.md", [one]) for one in (*places, *([os.path.join(path, os.pardir)] * is_checkpoint))]
    texts = [text for text in (files.read(one).text for one in cards if one) if "Framework versions" in text]
    folder.card = File("README.md", max(texts, key=lambda text: "- Transformers" in text, default=""))
    return folder


def _base_config(adapter: dict[str, Any]) -> dict[str, Any]:
    """An adapter is saved without its model's config, which may be on this machine: in a folder, or the Hub's cache."""
    name = "".join(documents.strings(adapter.get("base_model_name_or_path")))
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    hub = os.environ.get("HF_HUB_CACHE") or os.path.join(os.environ.get("HF_HOME") or f"{cache}/huggingface", "hub")
    with suppress(BadInput, OSError, ValueError):
        snapshots = glob.glob(glob.escape(os.path.join(hub, f"models--{name.replace('/', '--')}", "snapshots")) + "/*")
        config = _json(_find(CONFIG, [name, *sorted(snapshots)]) if name else None)
        return {key: value for key, value in config.items() if key != "transformers_version"}  # that is not the run's
    return {}


def step_of(state: dict[str, Any]) -> int:
    """The step at which a state was saved."""
    step = state.get("global_step")
    return step if isinstance(step, int) and 0 < step < 2**63 else 0


def _find(name: str, places: list[str]) -> str | None:
    return next(filter(os.path.isfile, (os.path.join(place, name) for place in places)), None)


def _json(path: str | None) -> dict[str, Any]:
    if path is None:
        return {}
    document = documents.from_json(files.read(path, limit=MAX_JSON))
    if not isinstance(document, dict):
        raise BadInput(f"{path}: not a JSON object")
    return document
