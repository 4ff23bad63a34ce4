"""Finds the settings that a later release ignores, and the architectures that travel: python -m tools.ignored_settings

A suspect is a config key that an architecture's code reads on the last release of transformers 4, and not on the
newest. It is confirmed if changing it changes a tiny model's answer, and the newest release does not follow. The same
models, unchanged, go up to the newest release and back down.
`compatfix.files.formats.ignored` describes the file.
"""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from compatfix.core.releases import RELEASES
from compatfix.core.versions import Span
from compatfix.files.formats import ignored
from compatfix.files.formats.architectures import LAST_OF_4

from . import running, tiny_models
from .surface import unpacked

_LATER = [release for release in RELEASES["transformers"] if Span("5.0.0").covers(release)]


def _source(release: str, folder: str) -> str:
    files = (unpacked("transformers", release) / "transformers" / "models" / folder).glob("modeling_*.py")
    return "".join(file.read_text(encoding="utf-8") for file in files if not re.search("_(tf|flax)_", file.name))


@cache
def _words(release: str, folder: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", _source(release, folder)))


def _other_values(key: str, default: Any, source: str) -> list[Any]:
    if isinstance(default, str):
        named = re.findall(rf'{key} == "(\w+)"', source) or ["relu"]
        return [value for value in dict.fromkeys(named) if value != default][:3]
    return (
        [not default] if isinstance(default, bool) else [default * 2 or 1] if isinstance(default, (int, float)) else []
    )


def _suspects(folder: str, settings: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    source = _source(LAST_OF_4, folder)
    for key in sorted(settings.keys() & _words(LAST_OF_4, folder) - _words(_LATER[-1], folder)):
        yield from ((key, value) for value in _other_values(key, settings[key], source) if "init" not in key)


def _names(model: Any) -> Any:
    return sorted(model.state_dict())


def _save_old(work: Path) -> dict[str, Any]:
    import transformers

    saved: dict[str, Any] = {}
    for kind in list(transformers.CONFIG_MAPPING.keys()):
        with suppress(Exception):  # it has no defaults, or needs another package
            config = transformers.CONFIG_MAPPING[kind]()
            settings, folder = tiny_models.shrunk(config.to_dict()), type(config).__module__.split(".")[-2]
            suspects = list(_suspects(folder, settings))
            saved[kind] = {"folder": folder, "defaults": {key: settings[key] for key, _ in suspects}, "answers": {}}
            for key, value in [("", None), *suspects]:
                with suppress(*[Exception] * bool(key)):  # without the unchanged model, the others tell nothing
                    model = tiny_models.build(kind, {**settings, **({key: value} if key else {})})
                    model.save_pretrained(work / (name := f"{kind} {key} {value}"))
                    saved[kind].setdefault("names", _names(model))
                    saved[kind]["answers"][name] = tiny_models.answer(type(model).from_pretrained(work / name))
    return saved


def _read(work: Path) -> dict[str, Any]:
    """Unpatched, but for the saving, which is what `repair` would do."""
    import torch
    import transformers

    import compatfix

    answers, is_new = {}, Span("5.0.0").covers(transformers.__version__)
    for folder in sorted(work.iterdir()):
        with suppress(Exception):
            compatfix.revert()
            model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
            answers[folder.name] = tiny_models.answer(model)
            if is_new and folder.name.split(" ")[1] == "":
                answers[f"names of {model.config.model_type}"] = _names(model)
                compatfix.apply(only=["older-spellings"])
                model.save_pretrained(work.with_name("new") / folder.name)
    return answers


def _since(folder: str, word: str) -> str:
    return next(release for release in _LATER if word not in _words(release, folder))


def main() -> int:
    """Write the file, and print the suspects that could not be tried."""
    with tempfile.TemporaryDirectory() as work:
        saved = running.on(LAST_OF_4, __spec__.name, _save_old, Path(work, "old"))
        up = running.on(_LATER[-1], __spec__.name, _read, Path(work, "old"))
        down = running.on(LAST_OF_4, __spec__.name, _read, Path(work, "new"))
    table: dict[str, Any] = {}
    for kind, found in saved.items():
        plain = found["answers"].get(name := f"{kind}  None")
        ways = [way for way, answers in (("up", up), ("down", down)) if tiny_models.agree(plain, answers.get(name))]
        entry = table[kind] = {"checked": ways, "ignored": {}}
        for name, answer in found["answers"].items() if "up" in ways else ():
            if not tiny_models.agree(plain, answer) and name in up and not tiny_models.agree(answer, up[name]):
                key = name.split(" ")[1]
                entry["ignored"][key] = [found["defaults"][key], _since(found["folder"], key)]
        entry["same_names"] = "names" in found and found["names"] == up.get(f"names of {kind}")
        words = _words(LAST_OF_4, found["folder"])
        entry["head_mask"] = "head_mask" in words and "head_mask" not in _words(_LATER[-1], found["folder"])
    confirmed = {key for entry in table.values() for key in entry["ignored"]}
    for kind, found in saved.items():  # where a model could not be run, a key that several others ignore is ignored too
        for key, default in found["defaults"].items() if "up" not in table[kind]["checked"] else ():
            if sum(key in entry["ignored"] for entry in table.values()) > 2 and key in confirmed:
                table[kind]["ignored"][key] = [default, _since(found["folder"], key)]
            else:
                print(f"{kind}.{key} could not be tried")
    kept = {kind: {key: value for key, value in entry.items() if value} for kind, entry in table.items()}
    running.write(ignored.FILE, {kind: entry for kind, entry in kept.items() if entry})
    print(
        json.dumps({way: sum(way in entry["checked"] for entry in table.values()) for way in ("up", "down")}),
        len(table),
    )
    return 0


if __name__ == "__main__":
    running.serve([_save_old, _read], main)
