"""One place that needs a change, and the edits that `rewriting` can make there."""

from __future__ import annotations

import ast
from collections.abc import Collection, Mapping
from typing import NamedTuple, Optional, Union


class CallEdit(NamedTuple):
    """Keywords to `rename`, `drop` and `add`, with source text; whether the call loses its method; and what follows the
    call.
    """

    rename: Mapping[str, str] = {}
    drop: Collection[str] = ()
    add: Mapping[str, str] = {}
    calls_receiver: bool = False
    suffix: str = ""
    needs: str = ""  # an import statement


class ImportEdit(NamedTuple):
    """One name of a `from` statement now comes from this module, under this name."""

    old: str
    module: str
    name: str


class AttributeEdit(NamedTuple):
    """The attribute's new name."""

    name: str


Edit = Union[CallEdit, ImportEdit, AttributeEdit]


class Change(NamedTuple):
    """Without an `edit`, `text` says what the user has to check. In a notebook, `line` counts within `cell`."""

    file: str
    cell: int | None
    line: int
    text: str
    node: ast.AST
    edit: Edit | None = None

    @property
    def place(self) -> str:
        """As a message gives it."""
        return f"{self.file}{f', cell {self.cell}' if self.cell else ''}:{self.line}"


Proposal = tuple[str, Optional[Edit]]


def literal(value: object) -> str:
    """With double quotes, as most code has them."""
    return repr(value).replace("'", '"')


def keywords(call: ast.Call) -> dict[str, ast.expr]:
    """Those that are written in the call."""
    return {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}


def is_open(call: ast.Call) -> bool:
    """Whether it unpacks keywords, which may hold any."""
    return any(keyword.arg is None for keyword in call.keywords)


def constant(node: ast.AST | None, otherwise: object = ...) -> object:
    """Its value, if it is written out."""
    return node.value if isinstance(node, ast.Constant) else otherwise
