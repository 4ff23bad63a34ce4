"""`compatfix repair`: give a saved model's small files the spellings that earlier releases read. It needs no torch."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any

from compatfix.core.terminal import show
from compatfix.doctor import portability as words
from compatfix.errors import CompatfixError
from compatfix.files.formats import portability
from compatfix.files.formats.folder import Folder


def register(commands: Any) -> None:
    """Add the command to the parser."""
    parser = commands.add_parser(
        "repair",
        help="make a saved model load as the same model on earlier releases",
        description="Adds the keys and files that earlier releases read to a folder's config, tokenizer and "
        "processor, as a save with compatfix would have. The weights are not changed.",
        epilog="Exit status: 0 if nothing is left to repair; 1 if a setting cannot be repaired; 2 for bad input.",
    )
    parser.add_argument("folder", metavar="MODEL_FOLDER", help="a folder that save_pretrained or Trainer wrote")
    parser.add_argument("--dry-run", action="store_true", help="print the changes, and write nothing")
    parser.set_defaults(main=main)


def _refuse_unless_a_model(path: Path) -> None:
    if not path.is_dir():
        raise CompatfixError(f"{path} is not a folder" if path.exists() else f"no such folder: {path}")
    if not portability.holds_a_model(path):
        raise CompatfixError(f"{path} holds no saved model: it has none of {', '.join(portability.FILES)}")


def _refuse_unless_writable(path: Path, names: list[str]) -> None:
    if any(
        parent.name == "snapshots" and parent.parent.name.startswith("models--") for parent in path.resolve().parents
    ):
        raise CompatfixError(
            f"{path} is in the Hub's cache, which must match the Hub. Copy it with `cp -rL`, and repair the copy"
        )
    for one in (path, *(path / name for name in names if (path / name).exists())):
        if not os.access(one, os.W_OK) or not one.stat().st_mode & 0o222:
            raise CompatfixError(f"{one} is read-only, so nothing was changed")


def _write(folder: Folder) -> None:
    try:
        folder.write()
    except OSError as error:
        raise CompatfixError(
            f"cannot write in {folder.path}: {error.strerror}. No file is half-written. Run repair again to finish"
        ) from error


def main(options: argparse.Namespace) -> int:
    """Print each change, and make it."""
    _refuse_unless_a_model(path := Path(options.folder))
    folder = portability.examine(path)
    made, left = [one for one in folder.changes if not one.obstacle], words.unrepairable(folder)
    files = list(dict.fromkeys(one.file for one in made))
    if made and not options.dry_run:
        _refuse_unless_writable(path, files)
        _write(folder)
    verb = "Would change" if options.dry_run else "Changed"
    show(
        f"{verb} {', '.join(files)}:" if made else "Nothing was changed." if left else "Nothing to repair.",
        colour="bold",
    )
    for change in made:
        show(words.edit(change), 2, hanging=2)
    if left:
        show("This cannot be repaired:", colour="red")
    for line in left:
        show(line, 2, hanging=2)
    return int(bool(left))
