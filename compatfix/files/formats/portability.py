"""All that a saved folder needs so that earlier releases read it as the same model."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from compatfix.errors import CompatfixError
from compatfix.files.formats import adapters, architectures, configs, processors, tokenizers
from compatfix.files.formats.folder import Folder

FILES = (configs.FILE, tokenizers.FILE, processors.FILE, *processors.PART_FILES, adapters.FILE)


def holds_a_model(path: Path) -> bool:
    """Or a tokenizer, a processor or an adapter."""
    return any((path / name).is_file() for name in FILES)


def _translate_config(folder: Folder) -> None:
    """Nothing can read the result back here, so only an architecture that the table was checked on is changed."""
    if architectures.is_shared((folder.json(configs.FILE) or {}).get("model_type")):
        configs.translate(folder)


def examine(path: Path) -> Folder:
    """The folder with its changes, none of which is written yet. Raises CompatfixError for a damaged file."""
    folder = Folder.at(path)
    steps: list[tuple[str, Callable[[Folder], None]]] = [
        (configs.FILE, configs.undo_harm),
        (configs.FILE, _translate_config),
        (tokenizers.FILE, tokenizers.undo_harm),
        (tokenizers.FILE, tokenizers.translate),
        (tokenizers.RULES, tokenizers.add_vocabulary),
        (tokenizers.RULES, tokenizers.list_added_tokens),
        (processors.FILE, processors.translate),
        (adapters.FILE, adapters.translate),
    ]
    for name, step in steps:
        try:
            step(folder)
        except CompatfixError:
            raise
        except OSError as error:
            raise CompatfixError(f"cannot read {error.filename}: {error.strerror}") from error
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise CompatfixError(f"{path / name}, or a file that it goes with, is damaged: {error}") from error
    return folder
