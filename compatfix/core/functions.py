"""Questions about a function that can be answered without running it."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Iterator
from typing import Any, TypeVar

F = TypeVar("F")
_LIBRARIES = ("transformers", "accelerate", "torch", "compatfix")


def compile_time(function: F) -> F:
    """Have torch.compile run the function while it traces and keep the result, which must be a constant.

    This is the mark of `torch.compiler.assume_constant_result`, set without the cost of importing dynamo.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def layers(function: Any) -> Iterator[Any]:
    """The plain functions that a callable is made of, from its outermost wrapper inwards."""
    while function is not None:
        function = getattr(function, "__func__", function)
        if inspect.isfunction(function):
            yield function
        function = function.func if _is_bare_partial(function) else getattr(function, "__wrapped__", None)


def _is_bare_partial(function: Any) -> bool:
    return isinstance(function, functools.partial) and not hasattr(function, "__wrapped__")


def innermost(function: Any) -> Any:
    """The function under every wrapper, or None if the callable is not made of functions."""
    return next(reversed(list(layers(function))), None)


def bare(wrapper: Any) -> Any:
    """The object under any that stand in for it."""
    inner = getattr(wrapper, "__wrapped__", None)
    return wrapper if inner is None else bare(inner)


def package_of(function: Any) -> str:
    """The top-level package that a plain function was written in; `functools.wraps` cannot disguise it."""
    return str(function.__globals__.get("__name__", "")).partition(".")[0]


def is_upstream(function: Any, makers: tuple[str, ...] = ("transformers",)) -> bool:
    """Whether the callable is transformers' own, or these makers', with no wrapper from other code around it."""
    packages = [package_of(layer) for layer in layers(function)]
    return bool(packages) and packages[-1] in makers and all(package in _LIBRARIES + makers for package in packages)


def signature(function: Any, follow_wrapped: bool = True) -> inspect.Signature:
    """`inspect.signature`, which from Python 3.14 would raise for an annotation that names what is not imported."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF)
    return inspect.signature(function, follow_wrapped=follow_wrapped)


def parameters(function: Any) -> list[str]:
    """The names of a callable's parameters. A function's code has them more cheaply than its signature."""
    inner = innermost(function)
    return inspect.getargs(inner.__code__).args if inner else list(signature(function).parameters)


def takes_any_keyword(function: Any) -> bool:
    """Whether the function has a `**kwargs` parameter."""
    inner = innermost(function)
    return inner is None or bool(inner.__code__.co_flags & inspect.CO_VARKEYWORDS)


def takes(function: Any, name: str) -> bool:
    """Whether the callable can be given this keyword."""
    declared = signature(function).parameters
    return name in declared or any(one.kind is one.VAR_KEYWORD for one in declared.values())


def names(function: Any) -> tuple[str, ...]:
    """The function's parameters and local variables."""
    inner = innermost(function)
    return () if inner is None else inner.__code__.co_varnames
