"""Reads a save's small files with the installed release's own classes, before and after they are translated.

No weights and no vocabulary are read, and no code of the user's runs.
"""

from __future__ import annotations

import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from compatfix.core import functions
from compatfix.files.formats import adapters, architectures, configs, renamed, tokenizers
from compatfix.files.formats.folder import Folder
from compatfix.files.formats.json_files import Json

# Only the weights can say whether this is right, and they have decided its translation.
_BY_THE_WEIGHTS = "tie_word_embeddings"
_ALSO_IN_THE_RULES = ("added_tokens_decoder", "add_prefix_space")


def difference(folder: Folder, read: Callable[[Path], Json]) -> str | None:
    """What would go wrong on this release if the folder's changes were written, in words."""
    changed = {name: text for name, text in folder.contents().items() if name not in tokenizers.VOCABULARY_FILES}
    if not changed or folder.path is None:
        return None
    with tempfile.TemporaryDirectory() as scratch:
        for name, text in changed.items():
            Path(scratch, name).write_bytes(text)
        try:
            before, after = read(folder.path), read(Path(scratch))
        except Exception as error:
            return f"they could not be read back ({type(error).__name__})"
    # Compared as text, since NaN differs from itself.
    differing = (key for key in before if before[key] != after.get(key) and repr(before[key]) != repr(after.get(key)))
    return next((f"this release would read another {key}" for key in differing), None)


def _upstreams(thing: object) -> list[Any]:
    return [cls for cls in type(thing).__mro__ if cls.__module__.startswith("transformers.")]


def shared_parts(config: Any, saved: Json) -> Iterator[tuple[Json, Any]]:
    """The outermost nodes of a saved config whose architecture an older release has, each with upstream's class."""
    cls = _upstreams(config)[0]
    if architectures.is_shared(cls.model_type):
        yield saved, cls
    elif not architectures.releases(cls.model_type):  # the user's own, which may hold one of upstream's
        for name, part in vars(config).items():
            if isinstance(saved.get(name), dict) and isinstance(part, sys.modules["transformers"].PretrainedConfig):
                yield from shared_parts(part, saved[name])


def config(saved: Any, folder: Path) -> Json:
    """Every setting, by its path."""
    settings = {}
    for number, (node, cls) in enumerate(shared_parts(saved, json.loads((folder / configs.FILE).read_bytes()))):
        made = cls(**getattr(cls, "_decode_special_floats", dict)(node)).to_dict()
        nested = dict(configs.nodes(made, f"{number}." if number else ""))
        for path, part in nested.items():
            own = (key for key in part if f"{path}{key}." not in nested and key != _BY_THE_WEIGHTS)
            settings.update({f"{path}{key}": part[key] for key in own})
    return settings


def tokenizer(folder: Path) -> Json:
    """The keywords that upstream's loader makes of tokenizer_config.json. Before 5.0 it only gains the template."""
    if not tokenizers.is_from_5(json.loads((file := folder / tokenizers.FILE).read_bytes())):
        return {}
    base, settings = sys.modules["transformers.tokenization_utils_base"].PreTrainedTokenizerBase, {}
    keeping = type("Keeping", (base,), {"__init__": lambda _, *inputs, **keywords: settings.update(keywords)})
    functions.innermost(base._from_pretrained)(keeping, {"tokenizer_config_file": str(file)}, "", {})
    # tokenizer.json, which is not read here, holds these too.
    return {key: _texts(value) for key, value in settings.items() if key not in _ALSO_IN_THE_RULES}


def _texts(value: object) -> object:
    """A token that is listed as added is read as an object, and otherwise as its text."""
    return list(map(_texts, value)) if isinstance(value, list) else getattr(value, "content", value)


def processor(saved: Any, folder: Path) -> Json:
    """The settings of each part that has a file of its own on an earlier release."""
    parts = {name: _upstreams(part)[0] for name in renamed.PROCESSOR_PARTS if (part := vars(saved).get(name))}
    made = {name: cls.from_pretrained(folder).to_dict() for name, cls in parts.items()}
    return {f"{name}.{key}": repr(value) for name, settings in made.items() for key, value in settings.items()}


def adapter(folder: Path) -> Json:
    """Without the keys that only record how it was made."""
    made = sys.modules["peft"].PeftConfig.from_pretrained(str(folder)).to_dict()
    return {f"{adapters.FILE}'s {key}": value for key, value in made.items() if key not in renamed.ADAPTER_RECORDS}
