"""`compatfix migrate`: rewrite code so that it does on the installed releases what it did on earlier ones."""

from __future__ import annotations

import argparse
import ast
import difflib
import importlib.util
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from compatfix.core.releases import NEWEST_TESTED
from compatfix.core.terminal import printable, show
from compatfix.doctor.upgrade import FROM_HELP, old_stack, show_changes
from compatfix.errors import CompatfixError
from compatfix.files.formats import json_files
from compatfix.source import code, files
from compatfix.source.files import BadInput
from compatfix.source.migrating import finding
from compatfix.source.migrating.changes import Change
from compatfix.source.migrating.documents import Document

T = TypeVar("T")

_UPSTREAM = re.compile(
    rb"transformers|accelerate|peft|trl|apply_chat_template|get_\w+_features|batch_decode|register_forward_hook"
)


def register(commands: Any) -> None:
    """Add the command to the parser."""
    parser = commands.add_parser(
        "migrate",
        help="rewrite scripts and notebooks for the installed releases",
        epilog=(
            "Exit status: 0 if nothing is left to do; 1 if some place needs your check, or a file was not read; "
            "2 for bad usage."
        ),
    )
    parser.add_argument("paths", nargs="+", metavar="PATH", help="scripts, notebooks or source folders")
    parser.add_argument("--from", dest="origin", required=True, metavar="VERSION", help=FROM_HELP)
    parser.add_argument("--dry-run", action="store_true", help="print a diff, and change nothing")
    parser.set_defaults(main=main)


def _read(paths: list[str], unread: list[str]) -> dict[str, Document]:
    """Only a file that names one of the libraries is parsed, or one that names a class which such a file defines."""
    found = (file for path in paths for file in (code.sources(path) if os.path.isdir(path) else [path]))
    documents: dict[str, Document] = {}
    waiting = {}
    for path in {os.path.realpath(path): path for path in found}.values():
        try:
            waiting[path] = files.read_bytes(
                path, code.MAX_NOTEBOOK if path.lower().endswith(".ipynb") else code.MAX_CODE
            )
        except BadInput as error:
            if path in paths:
                raise
            unread.append(str(error))
    chosen = [path for path, data in waiting.items() if path in paths or _UPSTREAM.search(data)]
    while chosen:
        classes = set[bytes]()
        for path in _progress(chosen, "Reading"):
            try:
                documents[path] = Document(path, waiting.pop(path), unread)
            except BadInput as error:
                unread.append(str(error))
                continue
            nodes = (node for piece in documents[path].pieces for node in piece.tree.body)
            classes.update(node.name.encode() for node in nodes if isinstance(node, ast.ClassDef) and node.bases)
        chosen = [
            path for path, data in waiting.items() if classes and not classes.isdisjoint(re.findall(rb"\w+", data))
        ]
    return documents


def _progress(items: Iterable[T], label: str) -> Iterable[T]:
    from tqdm import tqdm

    return tqdm(items, label, unit=" files", delay=0.5, leave=False, disable=None)  # type: ignore[no-any-return]


def _can_edit(change: Change, lines: list[str], piece: code.Piece, in_text: set[ast.AST]) -> bool:
    """Not within an f-string, whose quotes an edit could end; nor where IPython's syntax has shifted the columns."""
    numbers = range(getattr(change.node, "lineno", 1) - 1, getattr(change.node, "end_lineno", 0))
    return change.node not in in_text and all(lines[at].rstrip("\r\n") == piece.lines[at] for at in numbers)


def _migrate(document: Document, changes: list[Change], is_dry: bool) -> list[Change]:
    """Gives the changes, of which those that could not be made have lost their edit."""
    from compatfix.source.migrating import rewriting

    sources, outcome = {}, []
    for piece in document.pieces:
        here = [change for change in changes if change.cell == piece.cell]
        if not here:
            continue
        old = document.source(piece.cell)
        lines, nodes = rewriting.split(old), list(ast.walk(piece.tree))
        in_text = {part for node in nodes if isinstance(node, ast.JoinedStr) for part in ast.walk(node)}
        imports = (
            node
            for node in piece.tree.body
            if isinstance(node, (ast.Import, ast.ImportFrom)) and "transformers" in ast.dump(node)
        )
        anchor = next(imports, None) or (
            piece.tree.body[0]
            if piece.cell
            and not piece.lines[0].startswith("%%")
            and isinstance(piece.tree.body[0], (ast.Assign, ast.Expr))
            else None
        )
        for change in here:
            lacks_anchor = getattr(change.edit, "needs", "") and (anchor is None or anchor.lineno > change.line)
            if change.edit is not None and (lacks_anchor or not _can_edit(change, lines, piece, in_text)):
                change = change._replace(text=f"{change.text}. Make this change by hand.", edit=None)
            outcome.append(change)
        if made := [change for change in outcome if change.cell == piece.cell and change.edit is not None]:
            sources[piece.cell] = new = rewriting.rewritten(old, made, anchor)
            name = f"{document.path}, cell {piece.cell}" if piece.cell else document.path
            code.parsed(files.File(f"{name}, as it would be rewritten", re.sub("\r\n?", "\n", new)))
            for line in difflib.unified_diff(lines, rewriting.split(new), name, name) if is_dry else ():
                print(printable(line.rstrip("\r\n").expandtabs()))
    if sources and not is_dry:
        json_files.replace(Path(os.path.realpath(document.path)), document.with_sources(sources))
    return outcome


def main(options: argparse.Namespace) -> int:
    """Rewrite what is proved, and list the rest."""
    if not all(map(importlib.util.find_spec, ("libcst", "tqdm"))):
        raise CompatfixError('migrate needs libcst: pip install "compatfix[migrate]"')
    from compatfix.doctor.pins import environment

    old, new, unread = old_stack(options.origin), environment.read_stack()[0], list[str]()
    documents = _read(options.paths, unread)
    by_file: dict[str, list[Change]] = {}
    for change in finding.find(
        code.Code({path: document.pieces for path, document in documents.items()}, unread), old, new
    ):
        by_file.setdefault(change.file, []).append(change)
    changes = []
    for path in _progress(by_file, "Rewriting"):
        try:
            changes += _migrate(documents[path], by_file[path], options.dry_run)
        except (BadInput, OSError, UnicodeError) as error:
            unread.append(f"{path}: {error}")
    if not new.get("transformers"):
        show(f"Note: transformers is not installed, so this is for {NEWEST_TESTED['transformers']}.", colour="yellow")
    show_changes(changes, "Would rewrite" if options.dry_run else "Rewrote")
    for reason in unread:
        show(f"Left as it is: {reason}", colour="red", hanging=2)
    return int(bool(unread) or any(change.edit is None for change in changes))
