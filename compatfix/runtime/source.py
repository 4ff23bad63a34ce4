"""What the syntax tree of a function shows. Where its source is not to be had, it shows nothing."""

from __future__ import annotations

import ast
import inspect
import textwrap
from functools import lru_cache
from types import CodeType
from typing import Any, TypeVar

from compatfix.runtime import code, functions

Node = TypeVar("Node", bound=ast.AST)


def nodes(function: Any, kind: type[Node]) -> list[Node]:
    """The function's nodes of one kind."""
    inner = functions.innermost(function)
    return [node for node in _nodes(inner.__code__) if isinstance(node, kind)] if inner else []


@lru_cache(maxsize=64)
def _nodes(compiled: CodeType) -> list[ast.AST]:
    try:
        text = inspect.getsource(compiled)
        # An indented block parses under an `if`, even when a docstring in it defeats dedent.
        return list(ast.walk(ast.parse("if 1:\n" + text if text[0].isspace() else textwrap.dedent(text))))
    except (OSError, SyntaxError):
        return []


def loss_calls(function: Any) -> list[ast.Call]:
    """The calls of `self.loss_function` in a function."""
    return [call for call in nodes(function, ast.Call) if ast.unparse(call.func) == "self.loss_function"]


def loss_forward(model_class: type) -> Any:
    """The `forward` of a model class, or of its nearest parent, that calls `self.loss_function`; or None."""
    forwards = (vars(parent).get("forward") for parent in model_class.__mro__)
    return next((forward for forward in forwards if "loss_function" in code.words(forward)), None)
