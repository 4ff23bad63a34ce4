"""The syntax trees of a script, a notebook or a source folder."""

from __future__ import annotations

import ast
import os
import re
import textwrap
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from compatfix.source import documents, files, local
from compatfix.source.files import BadInput, File

MAX_CODE, MAX_NOTEBOOK, MAX_FOLDER = 2 * 2**20, 128 * 2**20, 32 * 2**20  # bytes; a notebook holds its pictures
MAX_ENTRIES = 200_000

_SUFFIXES = (".py", ".ipynb")
_NOT_SOURCE = {"site-packages", "node_modules", "__pycache__", "wandb"}
_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}
_MAGIC = re.compile(r"(\s*)(?:(?:[\w, ]+=\s*)?(?:!(?!=)|%(?=[%a-zA-Z]))|\?|[\w.]+\?+\s*$|(?:pip|cd|ls|conda) [\w./~-])")
_AROUND_PYTHON = re.compile(r"^(\s*)%time ")
_PYTHON_CELLS = ("%%time", "%%capture", "%%prun", "%%writefile", "%%file", "%%python")


class Piece(NamedTuple):
    """A file's code, or that of one cell of a notebook."""

    tree: ast.Module
    lines: list[str]
    cell: int | None = None


class Code(NamedTuple):
    """The pieces of each file, and why some could not be read."""

    by_file: dict[str, list[Piece]]
    unread: list[str]


def read(path: str) -> Code:
    """A folder, or a file with the local modules that it imports."""
    if os.path.isdir(path):
        unread: list[str] = []
        code = read_all([*sources(path), *local.mapped(path, unread)], unread)
    else:
        code = Code({}, [])
        code.by_file[files.name_of(path)] = list(_pieces(path, code.unread))
        _follow(code, [path])
    if not any(code.by_file.values()):
        raise BadInput(next(iter(code.unread), f"{files.name_of(path)} holds no Python code"))
    return code


def read_all(paths: list[str], unread: list[str]) -> Code:
    """A file that cannot be read does not stop the others."""
    code = Code({}, unread)
    _follow(code, paths)
    return code


def _follow(code: Code, paths: list[str]) -> None:
    """Read these files, and those that they bring with them."""
    waiting, seen, size = deque(paths), set[str](), 0
    while waiting:
        path = waiting.popleft()
        if (real := os.path.realpath(path)) in seen:
            continue
        seen.add(real)
        name = files.name_of(path)
        try:
            if name not in code.by_file:
                code.by_file[name] = list(_pieces(path, code.unread))
        except BadInput as error:
            code.unread.append(str(error))
            continue
        size += sum(len(line) for piece in code.by_file[name] for line in piece.lines)
        if size > 2 * MAX_FOLDER:
            code.unread.append(f"{len(waiting)} more files, as it reads at most {2 * MAX_FOLDER // 2**20} MiB of code")
            return
        for tree in (piece.tree for piece in code.by_file[name]):
            waiting.extend((*local.imported(path, tree), *local.loaded(path, tree, code.unread)))


def sources(folder: str) -> list[str]:
    """The scripts and notebooks in it, without those of environments and hidden folders."""
    found, size, entries = [], 0, 0
    for parent, folders, names in os.walk(folder):
        entries += len(folders) + len(names)
        if parent != folder and _ENVIRONMENT & {*folders, *names}:
            folders[:], names = [], []
        folders[:] = sorted(one for one in folders if not one.startswith(".") and one not in _NOT_SOURCE)
        for name in sorted(one for one in names if one.lower().endswith(_SUFFIXES) and not one.startswith(".")):
            if os.path.isfile(path := os.path.normpath(os.path.join(parent, name))):
                found.append(path)
                size += min(os.path.getsize(path), MAX_CODE // (1 if name.endswith(".py") else 20))
        if size > MAX_FOLDER or entries > MAX_ENTRIES:
            limit = f"{MAX_FOLDER // 2**20} MiB of code" if size > MAX_FOLDER else f"{MAX_ENTRIES} files"
            raise BadInput(f"{folder} holds more than the limit of {limit}. Give one of its subfolders")
    if not found:
        raise BadInput(
            f"{folder} holds neither Python code nor a run (trainer_state.json, training_args.bin, a model's "
            "config.json or a checkpoint)"
        )
    return found


def _pieces(path: str, unread: list[str]) -> Iterator[Piece]:
    is_notebook = path.lower().endswith(".ipynb")
    return pieces_of(files.read(path, limit=MAX_NOTEBOOK if is_notebook else MAX_CODE), is_notebook, unread)


def pieces_of(file: File, is_notebook: bool, unread: list[str]) -> Iterator[Piece]:
    """A cell that does not parse is named in `unread`."""
    if not is_notebook and not (re.match(r'\s*\{\s*"', file.text) and '"cells"' in file.text):
        yield parsed(file)
        return
    cells = documents.code_cells(file, documents.from_json(file))
    if sum(len(text) for _, text in cells) > MAX_CODE:
        raise BadInput(f"{file.name}: its code is larger than the limit of {MAX_CODE // 2**20} MiB")
    for number, text in cells:
        if not text.lstrip().startswith("%%") or text.lstrip().startswith(_PYTHON_CELLS):
            try:
                yield parsed(File(f"{file.name}, cell {number}", textwrap.dedent(text)))._replace(cell=number)
            except BadInput as error:
                unread.append(str(error))


def parsed(file: File) -> Piece:
    """IPython's own lines are also found in scripts that were exported from a notebook."""
    with suppress(BadInput):
        return Piece(documents.from_python(file), file.lines)
    lines, continued = [], False
    for line in (_AROUND_PYTHON.sub(r"\1", one) for one in file.lines):
        magic = _MAGIC.match(line[:200])
        lines.append("" if continued else f"{magic[1]}pass" if magic else line)
        continued = bool(continued or magic) and line.rstrip().endswith("\\")
    return Piece(documents.from_python(file._replace(text="\n".join(lines))), lines)
