"""The one place where compatfix looks into a function's compiled code: for the names and numbers that it uses.

Nothing else tells an argument that is taken from one that is used, or shows a branch that the first micro-batch did
not run. Source could, but a function that was typed into a console or sent to a worker has none. No value or flow of
control is worked out from it.
"""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable
from functools import lru_cache
from types import CellType, CodeType
from typing import Any

from compatfix.core import functions


def words(function: Any) -> frozenset[str]:
    """The attributes, globals, parameters and keys that a callable names, also in its wrappers and inner functions.

    What it calls a local variable says nothing.
    """
    own = [layer for layer in functions.layers(function) if functions.package_of(layer) != "compatfix"] or [
        *functions.layers(function)
    ][-1:]
    return frozenset().union(*(_words(layer.__code__) for layer in own))


@lru_cache(maxsize=512)
def _words(code: CodeType) -> frozenset[str]:
    constants = [
        part for constant in code.co_consts for part in (constant if isinstance(constant, tuple) else (constant,))
    ]
    keys = (constant for constant in constants if isinstance(constant, str) and constant.isidentifier())
    inner = (_words(constant) for constant in constants if isinstance(constant, CodeType))
    named = frozenset((*code.co_names, *inspect.getargs(code).args, *code.co_freevars, *keys))
    return named | frozenset().union(*inner) - {*code.co_cellvars}


def numbers(function: Any) -> list[float]:
    """The numbers that are written out in a function."""
    inner = functions.innermost(function)
    return [constant for constant in inner.__code__.co_consts if type(constant) in (int, float)] if inner else []


def variables(function: Any) -> dict[str, Any]:
    """The values that a function names, of its module and of its closure."""
    inner = functions.innermost(function)
    if inner is None:
        return {}
    cells = zip(inner.__code__.co_freevars, inner.__closure__ or ())
    enclosing = {name: cell.cell_contents for name, cell in cells if cell != CellType()}
    return {
        **{name: inner.__globals__[name] for name in _words(inner.__code__) & inner.__globals__.keys()},
        **enclosing,
    }


def with_helpers(function: Any, owner: type = object) -> list[Callable[..., Any]]:
    """The function, and those that it names: of its module, its closure and the class `owner`."""
    inner = functions.innermost(function)
    methods = (getattr(owner, name, None) for name in words(inner))
    return [one for one in (inner, *variables(inner).values(), *methods) if inspect.isfunction(one)]


def reads(function: Any, name: str, through_keywords: bool = False) -> bool:
    """Whether the function's body uses the argument of this name; or may, by handing on its `**kwargs`."""
    inner = functions.innermost(function)
    if inner is None:
        return through_keywords
    wanted = {name, inspect.getargs(inner.__code__).varkw} if through_keywords else {name}
    return bool(wanted & _loaded(inner.__code__))


@lru_cache(maxsize=256)
def _loaded(code: CodeType) -> set[Any]:
    steps = (step for step in dis.get_instructions(code) if "LOAD_FAST" in step.opname or step.opname == "LOAD_CONST")
    values = (step.argval for step in steps if step.opname != "LOAD_CONST" or isinstance(step.argval, str))
    return {one for value in values for one in (value if isinstance(value, tuple) else (value,))} | {*code.co_cellvars}
