"""While a tokenizer or a processor is loaded, upstream finds translated copies of a newer release's files."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from compatfix.core.versions import Span, loaded_in
from compatfix.files.formats import json_files, processors, tokenizers
from compatfix.files.formats.folder import SAME, Change, Folder

_PROCESSOR_TEMPLATE = "chat_template.json"
_LOCATION = ("cache_dir", "proxies", "token", "revision", "local_files_only", "subfolder", "user_agent", "_commit_hash")
NAMES = (tokenizers.FILE, *tokenizers.VOCABULARY_FILES, processors.FILE, *processors.PART_FILES, _PROCESSOR_TEMPLATE)


class Translated:
    """The copies of one load. They are deleted when `cleanup` ends."""

    def __init__(self, cleanup: ExitStack[Any]) -> None:
        self._cleanup = cleanup
        self._copies: dict[tuple[str, str, str], str | None] = {}
        self._found: dict[tuple[str, str], dict[str, Path | None]] = {}  # by repository, and then by name
        self.has_acted = False

    def path(
        self, cached_file: Callable[..., str | None], source: str, name: str, options: dict[str, Any]
    ) -> str | None:
        """That of the copy of a file in a folder or a repository of the Hub. None if the file can stay as it is."""
        key = str(source), options.get("subfolder") or "", name
        if key not in self._copies:
            self._copies[key] = None
            folder = _folder(cached_file, source, options, self._found.setdefault(key[:2], {}))
            if (content := self._content(folder, name)) is not None:
                self._copies[key] = os.path.join(self._cleanup.enter_context(tempfile.TemporaryDirectory()), name)
                Path(str(self._copies[key])).write_bytes(content)
        return self._copies[key]

    def with_commit(self, source: str, options: dict[str, Any]) -> dict[str, Any]:
        """Upstream takes the commit from the path of its first file, which a copy does not have."""
        return _with_commit(options, self._found.get((str(source), options.get("subfolder") or ""), {}))

    def _content(self, folder: Folder, name: str) -> bytes | None:
        folder.for_reader = True
        if name == tokenizers.FILE:
            utils = sys.modules["transformers.utils"]
            tokenizers.translate(
                folder,
                templates=loaded_in("transformers", Span(fixed="4.52.0")),
                has_sentencepiece=utils.is_sentencepiece_available() and utils.is_protobuf_available(),
            )
            tokenizers.replace_class(folder)
        elif name in tokenizers.VOCABULARY_FILES and not folder.find(name):
            tokenizers.add_vocabulary(folder)
        elif name == _PROCESSOR_TEMPLATE and loaded_in("transformers", Span(fixed="4.47.0")):
            template = None if folder.find(name) else tokenizers.chat_templates(folder).get("default")
            return json_files.dumps({"chat_template": template}) if template else None
        elif name in (processors.FILE, *processors.PART_FILES) and loaded_in("transformers", Span(fixed="4.56.0")):
            folder.is_fresh = True  # a release that knows the nested parts prefers them
            processors.translate(folder)
        needed = [change for change in folder.changes if change.file == name and _is_needed(change)]
        self.has_acted |= any(one.effect != SAME for one in needed)
        return folder.contents().get(name) if needed else None


def _is_needed(change: Change) -> bool:
    return loaded_in(change.package, Span(fixed=change.since))


def _with_commit(options: dict[str, Any], found: dict[str, Path | None]) -> dict[str, Any]:
    """With the commit of one file, upstream answers for the others from its cache, without a request."""
    known = next((str(file) for file in found.values() if file), None)
    commit = sys.modules["transformers.utils"].extract_commit_hash(known, options.get("_commit_hash"))
    return {**options, "_commit_hash": commit} if commit else options


def _folder(
    cached_file: Callable[..., str | None], source: str, options: dict[str, Any], found: dict[str, Path | None]
) -> Folder:
    if os.path.isdir(source):
        return Folder.at(Path(source, options.get("subfolder") or ""))
    location = {name: options[name] for name in _LOCATION if name in options}
    quietly = {
        f"_raise_exceptions_for_{kind}": False for kind in ("gated_repo", "missing_entries", "connection_errors")
    }

    def find(name: str) -> Path | None:
        if name not in found:
            found[name] = None
            with suppress(OSError, ValueError):  # upstream's own request will report it
                file = cached_file(source, name, **_with_commit(location, found), **quietly)
                found[name] = Path(file) if file else None
        return found[name]

    return Folder(find)
