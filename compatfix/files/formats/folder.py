"""A saved model's small files, and the changes that let earlier releases read them as the same thing."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from compatfix.files.formats import json_files
from compatfix.files.formats.json_files import Json

# What an earlier release does without a change.
DIFFERS, FAILS, SAME = "differs", "fails", "same"
EVERY_RELEASE = ""  # as `since`
_BRIEF = 90  # characters
_UTF8 = ("tokenizer_config.json",)  # upstream writes the other files in ASCII


def brief(value: object) -> str:
    """A value for a message, as JSON."""
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _BRIEF else f"{text[:_BRIEF]}..."


class Change(NamedTuple):
    """Releases of `package` before `since` need `key` to be `value`, and otherwise take `instead`.

    It was not made if it has an `obstacle`, which says why in words.
    """

    file: str
    key: str
    value: object
    instead: object
    effect: str
    since: str = "5.0.0"
    package: str = "transformers"
    obstacle: str = ""
    is_removal: bool = False


class Conflict(NamedTuple):
    """Two spellings that disagree, as after an edit by hand. `everywhere`: all releases take the old one."""

    file: str
    old_key: str
    old_value: object
    new_key: str
    new_value: object
    since: str = "5.0.0"
    everywhere: bool = False


class Folder:
    """`find` gives the path of a file, or None. In one that `is_fresh` from a save, the newer spelling is right.

    One that is `for_reader` is only read, by this process. It also gets the keys that would do harm in a saved file.
    """

    for_reader = False

    def __init__(self, find: Callable[[str], Path | None], is_fresh: bool = False, path: Path | None = None) -> None:
        self.find, self.is_fresh, self.path = find, is_fresh, path
        self.changes: list[Change] = []
        self.conflicts: list[Conflict] = []
        self._documents: dict[str, Json | None] = {}
        self._new_files: dict[str, bytes] = {}

    @classmethod
    def at(cls, path: Path, is_fresh: bool = False) -> Folder:
        """One on this machine."""
        return cls(lambda name: path / name if (path / name).is_file() else None, is_fresh, path)

    @classmethod
    def of(cls, name: str, document: Json) -> Folder:
        """For one file that is in memory."""
        folder = cls(lambda name: None)
        folder._documents[name], folder.for_reader = document, True
        return folder

    def json(self, name: str) -> Json | None:
        """A file's content, to be changed in place."""
        if name not in self._documents:
            self._documents[name] = json_files.read(file) if (file := self.find(name)) else None
        return self._documents[name]

    def add_file(self, change: Change, content: bytes) -> None:
        """Write `change.file` anew."""
        self._new_files[change.file] = content
        self.changes.append(change)

    def set(self, node: Json, change: Change, source: str, is_derived: bool = True) -> None:
        """Put the older spelling of the setting `source` into a node of a file, under the key's last part."""
        name = change.key.rpartition(".")[2]
        if name not in node or (self.is_fresh and is_derived and node[name] != change.value):
            node[name] = change.value
            self.changes.append(change._replace(effect=SAME) if change.value == change.instead else change)
        elif node[name] != change.value:
            self.conflicts.append(Conflict(change.file, change.key, node[name], source, change.value, change.since))

    def replace(self, node: Json, change: Change) -> None:
        """Change or remove a key that earlier releases cannot read, where the newest reads the result the same."""
        name = change.key.rpartition(".")[2]
        node.pop(name) if change.is_removal else node.update({name: change.value})
        self.changes.append(change)

    def leave_to_reader(self, change: Change, reason: str) -> None:
        """Note a change that no saved file can have, and that `apply()` makes where it is loaded."""
        advice = "Call compatfix.apply() where it is loaded"
        self.changes.append(change._replace(obstacle=f"before {change.since}, {reason}. {advice}"))

    def contents(self) -> dict[str, bytes]:
        """Each file that has changed. New files come first, since a key may have been moved into one."""
        changed = dict.fromkeys(
            change.file for change in self.changes if not change.obstacle and change.file not in self._new_files
        )
        texts = {name: json_files.dumps(self._documents[name] or {}, name not in _UTF8) for name in changed}
        return {**self._new_files, **texts}

    def write(self) -> None:
        """Replace each of those in one step."""
        for name, content in self.contents().items():
            json_files.replace(Path(self.path or "", name), content)
