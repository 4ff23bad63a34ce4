"""One file as the rules see it, between two stacks."""

from __future__ import annotations

import ast
from collections.abc import Mapping

from compatfix.core.versions import Span
from compatfix.source.code import Piece
from compatfix.source.names import Names, dotted


class File:
    """`old` and `new` give a version for each package, or None where that is not known."""

    def __init__(
        self, names: Names, pieces: list[Piece], old: Mapping[str, str | None], new: Mapping[str, str]
    ) -> None:
        self.names, self.old, self.new = names, old, new
        self.cells = {node: piece.cell for piece in pieces for node in ast.walk(piece.tree)}
        self.nodes = list(self.cells)
        self.parents = {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}
        self.calls = [node for node in self.nodes if isinstance(node, ast.Call)]
        self.texts = {node.value for node in self.nodes if isinstance(node, ast.Constant)}
        self._calls_of: dict[str, list[ast.Call]] = {}
        for call in self.calls:
            self._calls_of.setdefault(dotted(call.func), []).append(call)

    def crosses(self, since: str, package: str = "transformers") -> bool:
        """Whether a change in that release lies between the two stacks."""
        return bool(
            self.old.get(package)
            and Span(fixed=since).covers(self.old[package])
            and Span(since).covers(self.new[package])
        )

    def calls_of(self, name: str) -> list[ast.Call]:
        """Those of a dotted name."""
        return self._calls_of.get(name, []) if name else []

    def variable_of(self, value: ast.AST) -> str:
        """The one name that an expression is assigned to."""
        parent = self.parents[value]
        return dotted(parent.targets[0]) if isinstance(parent, ast.Assign) and len(parent.targets) == 1 else ""

    def receiver(self, call: ast.Call) -> str:
        """The upstream class of the object whose method is called, where that is known."""
        found = self.names.instance_of(getattr(call.func, "value", None))
        return found.upstream if found else ""
