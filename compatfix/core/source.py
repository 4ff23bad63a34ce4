"""What the syntax tree of a function shows. Where its source is not to be had, it shows nothing."""

from __future__ import annotations

import ast
import inspect
import linecache
import textwrap
import tokenize
from functools import lru_cache
from types import CodeType
from typing import Any, TypeVar

from compatfix.core import code, functions

Node = TypeVar("Node", bound=ast.AST)


def nodes(function: Any, kind: type[Node]) -> list[Node]:
    """The function's nodes of one kind."""
    inner = functions.innermost(function)
    return [node for node in _nodes(inner.__code__) if isinstance(node, kind)] if inner else []


@lru_cache(maxsize=64)
def _nodes(compiled: CodeType) -> list[ast.AST]:
    try:
        # inspect.getsource would first search every loaded module for this file.
        text = "".join(inspect.getblock(linecache.getlines(compiled.co_filename)[compiled.co_firstlineno - 1 :]))
        if not text:
            return []
        # An indented block parses under an `if`, even when a docstring in it defeats dedent.
        return list(ast.walk(ast.parse("if 1:\n" + text if text[0].isspace() else textwrap.dedent(text))))
    except (SyntaxError, tokenize.TokenError):
        return []


def loss_calls(function: Any) -> list[ast.Call]:
    """The calls of `self.loss_function` in a function."""
    return [call for call in nodes(function, ast.Call) if ast.unparse(call.func) == "self.loss_function"]


def loss_forward(model_class: type) -> Any:
    """The `forward` of a model class, or of its nearest parent, that calls `self.loss_function`; or None."""
    forwards = (vars(parent).get("forward") for parent in model_class.__mro__)
    return next((forward for forward in forwards if "loss_function" in code.words(forward)), None)


def divides_by(function: Any, number: int, instance: object = None) -> bool:
    """Whether a divisor in the function holds this number: written out, in a variable around it, or on `instance`."""
    known = {**code.variables(function), **getattr(instance, "__dict__", {})}
    if not nodes(function, ast.AST):  # typed into a console, or a lambda amid other code: any number may be a divisor
        named = (*(known.get(name) for name in code.words(function)), *code.numbers(function))
        return any(type(value) in (int, float) and value == number for value in named)
    divisors = [node.right for node in nodes(function, ast.BinOp) if isinstance(node.op, ast.Div)]
    divisors += [node.value for node in nodes(function, ast.AugAssign) if isinstance(node.op, ast.Div)]
    parts = (vars(part) for divisor in divisors for part in ast.walk(divisor))
    values = (known.get(part.get("id") or part.get("attr") or "", part.get("value")) for part in parts)
    return any(type(value) in (int, float) and value == number for value in values)
