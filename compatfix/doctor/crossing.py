"""What is known of a saved folder on the other side of transformers 5.0, apart from the spelling of its settings."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from compatfix.core.versions import Span, Unpinned
from compatfix.errors import CompatfixError
from compatfix.files.formats import adapters, architectures, configs, ignored, modules, tokenizers
from compatfix.files.formats.folder import Folder
from compatfix.files.formats.json_files import Json

_FIVE = Span("5.0.0")
_WHOLE_FILE = ("PreTrainedTokenizerFast", "TokenizersBackend")  # these classes rebuild nothing


class Crossing(NamedTuple):
    """Sentences. With `fails`, loading raises."""

    problems: list[str]
    unchecked: list[str]
    fails: bool = False


def _of_model(config: Json, reader: str | Unpinned) -> Crossing:
    kind, saver = config.get("model_type"), config.get("transformers_version")
    if not isinstance(kind, str) or "auto_map" in config:  # doctor reads its code
        return Crossing([], [])
    if (span := architectures.releases(kind)) and span.covers(reader) is False:
        return Crossing([f"The model type {kind} is only in {span.describe('transformers')}."], [], fails=True)
    saver = saver if isinstance(saver, str) else None
    differing = [
        setting
        for setting in ignored.settings_in(config)
        if Span(setting.since).covers(saver) != Span(setting.since).covers(reader)
    ]
    is_same_side = saver and span and _FIVE.covers(saver) == _FIVE.covers(reader)
    ways = {way for way, side in ((ignored.UP, True), (ignored.DOWN, False)) if _FIVE.covers(reader) in (side, None)}
    is_checked = is_same_side or ways <= set(ignored.entry(kind).get("checked", ()))
    unchecked = f"The model type {kind} was not compared between transformers 4 and 5 in this direction."
    return Crossing([f"{configs.FILE}: {setting}." for setting in differing], [] if is_checked else [unchecked])


def _base_type(config: Json) -> object:
    with suppress(CompatfixError, OSError):
        if base := config.get("base_model_name_or_path"):
            return (Folder.at(Path(str(base))).json(configs.FILE) or {}).get("model_type")
    return None


def _of_adapter(config: Json) -> Crossing:
    """An adapter does not say which release made it, and so under which names its base had its layers."""
    kind = _base_type(config)
    if ignored.entry(kind).get("same_names") and not modules.rules_for("", kind):
        return _of_model({"model_type": kind}, Unpinned("any release"))._replace(problems=[], fails=False)
    cause = "Some releases name its base model's layers otherwise" if kind else "Its base model is not at hand"
    return Crossing([], [f"{cause}. If the names differ, the adapter loads only with compatfix.apply()."])


def _of_tokenizer(folder: Folder, reader: str | Unpinned) -> Crossing:
    config = folder.json(tokenizers.FILE) or {}
    is_rebuilt = folder.find(tokenizers.RULES) and config.get("tokenizer_class") not in _WHOLE_FILE
    if not is_rebuilt or tokenizers.is_from_5(config) or _FIVE.covers(reader) is False:
        return Crossing([], [])
    return Crossing(
        [], ["transformers 5 rebuilds the tokenizer from its class. compatfix.apply() keeps its file's rules."]
    )


def between(folder: Folder, reader: str | Unpinned) -> Crossing:
    """For an unpatched reader."""
    parts = [_of_model(folder.json(configs.FILE) or {}, reader), _of_tokenizer(folder, reader)]
    parts += [_of_adapter(config)] if (config := folder.json(adapters.FILE)) else []
    problems, unchecked = (
        [line for part in parts for line in part.problems],
        [line for part in parts for line in part.unchecked],
    )
    return Crossing(problems, unchecked, any(part.fails for part in parts))
