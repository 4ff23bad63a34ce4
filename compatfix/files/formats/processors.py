"""Moves a processor's parts out of processor_config.json, into the files that every release reads."""

from __future__ import annotations

from compatfix.files.formats import json_files, renamed
from compatfix.files.formats.folder import FAILS, Change, Folder
from compatfix.files.formats.json_files import Json

FILE = "processor_config.json"
PART_FILES = tuple(dict.fromkeys(renamed.PROCESSOR_PARTS.values()))
_SINCE = "4.56.0"


def translate(folder: Folder) -> None:
    """Earlier releases fail on the nested keys, so they cannot stay beside the files."""
    config = folder.json(FILE) or {}
    for file in PART_FILES:
        keys = [
            key for key, one in renamed.PROCESSOR_PARTS.items() if one == file and isinstance(config.get(key), dict)
        ]
        if not keys:
            continue
        content: Json = {name: value for key in keys for name, value in config[key].items()}
        there = None if folder.is_fresh else folder.json(file)
        is_shared = all(content[name] == value for key in keys for name, value in config[key].items())
        if not is_shared or any(content.get(name, value) != value for name, value in (there or {}).items()):
            reason = (
                f"{file} has other values" if is_shared else f"before {_SINCE}, {' and '.join(keys)} share one file"
            )
            folder.changes.append(Change(FILE, keys[0], config[keys[0]], there, FAILS, _SINCE, obstacle=reason))
            continue
        content.update({name: config[name] for name in ("processor_class",) if name in config})
        folder.add_file(
            Change(file, "", f"{' and '.join(keys)} of {FILE}", None, FAILS, _SINCE),
            json_files.dumps({**(there or {}), **content}),
        )
        for key in keys:
            folder.replace(config, Change(FILE, key, None, config[key], FAILS, _SINCE, is_removal=True))
