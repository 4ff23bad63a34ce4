"""What an output folder or a checkpoint holds. Of its checkpoints only the last whole one is read."""

from __future__ import annotations

import glob
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from compatfix import comparing
from compatfix.comparing import reading
from compatfix.doctor.folders import pickled
from compatfix.errors import CompatfixError
from compatfix.source import documents, files
from compatfix.source.files import BadInput, File
from compatfix.training.resuming.checkpoint import judge, newest_first
from compatfix.training.resuming.checkpoint import step_of as step_in_name

ARGUMENTS, STATE, CONFIG, ADAPTER = "training_args.bin", "trainer_state.json", "config.json", "adapter_config.json"
MAX_JSON = 128 * 2**20  # a log of a million steps

T = TypeVar("T")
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
    record_is_earlier: bool = False  # it is a checkpoint's, and no model was saved after that
    cut: dict[str, str] = field(default_factory=dict)  # the checkpoints after the last whole one, and their damage
    card: File = File("", "")
    remarks: list[str] = field(default_factory=list)


def _names(path: str) -> set[str]:
    try:
        return set(os.listdir(path))
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error


def is_trainers(path: str) -> bool:
    """Whether the folder holds a trace of training, and not only what `save_pretrained` writes."""
    if _names(path) & {ARGUMENTS, STATE, comparing.NAME} or any(map(_was_begun, newest_first(path))):
        return True
    return (
        not has_code(path)
        and _holds(path, "README.md", "- Transformers")
        and _holds(path, "README.md", "Framework versions")
    )


def has_code(path: str) -> bool:
    """Whether a script or a notebook lies in it."""
    return any(name.lower().endswith((".py", ".ipynb")) for name in _names(path))


def _holds(path: str, name: str, sign: str) -> bool:
    with suppress(BadInput):
        return os.path.isfile(place := os.path.join(path, name)) and sign in files.read(place).text
    return False


def is_run(path: str) -> bool:
    """Whether Trainer may have written this folder. A config or a model card beside code belongs to a project."""
    if is_trainers(path) or ADAPTER in _names(path):
        return True
    return not has_code(path) and (
        _holds(path, CONFIG, '"model_type"') or _holds(path, "README.md", "Framework versions")
    )


def _was_begun(checkpoint: str) -> bool:
    return any(_find(name, [checkpoint]) for name in (STATE, ARGUMENTS, CONFIG, ADAPTER))


def _damage(checkpoint: str) -> str | None:
    try:
        return judge(checkpoint).reason or None
    except OSError as error:
        raise BadInput(f"cannot read {error.filename}: {error.strerror}") from error


def _last_checkpoint(path: str) -> tuple[str | None, dict[str, str]]:
    """The last whole one, or else the last that holds anything; and those that a kill or a full disk has cut."""
    places = newest_first(path)
    cut: dict[str, str] = {}
    for place in places:
        if not (found := _damage(place)):
            return place, cut
        cut[os.path.basename(place)] = found
    return next(filter(_was_begun, places), None), cut


def read(path: str) -> Folder:
    """Each file is the folder's own, or else its last checkpoint's."""
    names = _names(path)
    last, cut = _last_checkpoint(path)
    own_name = os.path.basename(os.path.abspath(path))
    is_checkpoint = step_in_name(own_name) is not None
    if is_checkpoint and (found := _damage(path)):
        cut[own_name] = found
    folder = Folder(path, names | _names(last) if last else names, is_checkpoint, cut=cut)
    folder.remarks += [f"{name} is damaged: {found}" for name, found in cut.items()]
    places = [path, last] if last else [path]

    def first(name: str, parse: Callable[[str], T], among: list[str] = places) -> T | None:
        for place in among:
            try:
                if file := _find(name, [place]):
                    return parse(file)
            except BadInput:
                if os.path.basename(os.path.abspath(place)) not in cut:
                    raise
        return None

    states = [first(STATE, _json, [place]) or {} for place in places]
    records = [first(comparing.NAME, _record, [place]) or {} for place in places]
    saved_at = step_of(states[0]) or _recorded_step(records[0])
    if last and saved_at and step_of(states[1]) > saved_at:  # training went on after the folder was saved
        for by_place in (places, states, records):
            by_place.reverse()
    folder.state, folder.record = states[0] or states[-1], records[0] or records[-1]
    folder.record_is_earlier = places[0] == path and bool(states[0]) and not names & {comparing.NAME, ARGUMENTS}
    folder.adapter = first(ADAPTER, _json) or {}
    folder.config = first(CONFIG, _json) or _base_config(folder.adapter)
    folder.tokenizer = first("tokenizer_config.json", _json) or {}
    folder.arguments = first(ARGUMENTS, lambda file: _arguments(file, folder.remarks)) or pickled.Instance()
    # Trainer writes its card only to the output folder. The one in a checkpoint is PEFT's.
    cards = [_find("README.md", [one]) for one in (*places, *([os.path.join(path, os.pardir)] * is_checkpoint))]
    texts = [text for text in (files.read(card).text for card in cards if card) if "Framework versions" in text]
    folder.card = File("README.md", max(texts, key=lambda text: "- Transformers" in text, default=""))
    return folder


def _arguments(file: str, remarks: list[str]) -> pickled.Instance:
    data = files.read_bytes(file)
    if data.startswith(_LFS_POINTER):
        remarks.append(f"{ARGUMENTS} is only a pointer of Git LFS; `git lfs pull` fetches the file")
        return pickled.Instance()
    return pickled.arguments(data, file)


def _record(file: str) -> dict[str, Any]:
    try:
        return reading.read(Path(file))
    except (OSError, CompatfixError) as error:
        raise BadInput(f"{os.path.dirname(file)}: {error}") from error


def _recorded_step(found: dict[str, Any]) -> int:
    return step_of({"global_step": found["parts"][-1].get("last_step")}) if found else 0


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
