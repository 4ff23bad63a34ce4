"""Questions about a function that can be answered without running it. Source is only ever read."""

from __future__ import annotations

import ast
import functools
import inspect
import sys
import textwrap
from collections.abc import Iterator
from types import CodeType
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
    return bool(packages) and packages[-1] in makers and all(one in _LIBRARIES + makers for one in packages)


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


def reads(function: Any, name: str, through_keywords: bool = False) -> bool:
    """Whether the function's body uses this argument by its name; or may, by handing on its `**kwargs`."""
    inner = innermost(function)
    if inner is None:
        return through_keywords
    code = inner.__code__
    wanted = {name, inspect.getargs(code).varkw} if through_keywords else {name}
    return bool(wanted & _loaded(code))


@functools.lru_cache(maxsize=256)
def _loaded(code: CodeType) -> set[str]:
    """The one place where bytecode is read. Unlike source, it is there for a function typed into a console too."""
    import dis

    loads = (step.argval for step in dis.get_instructions(code) if "LOAD_FAST" in step.opname)
    return {one for value in loads for one in (value if isinstance(value, tuple) else (value,))} | set(code.co_cellvars)


def runs_own_backward(training_step: Any) -> bool:
    """Whether the method, or a wrapper around it, calls `backward` in code that is not upstream's."""
    own = (layer for layer in layers(training_step) if package_of(layer) not in ("transformers", "compatfix"))
    return any("backward" in layer.__code__.co_names for layer in own)


def mentions(function: Any, name: str) -> bool:
    """Whether the function's body names this attribute or global."""
    inner = innermost(function)
    return inner is not None and name in inner.__code__.co_names


def syntax(function: Any) -> ast.AST | None:
    """The function's syntax tree, or None where its source is not to be had."""
    inner = innermost(function)
    return inner and _syntax(inner.__code__)


@functools.lru_cache(maxsize=256)
def _syntax(code: CodeType) -> ast.AST | None:
    try:
        text = inspect.getsource(code)
        # An indented block parses under an `if`, even when a docstring in it defeats dedent.
        return ast.parse("if 1:\n" + text if text[0].isspace() else textwrap.dedent(text))
    except (OSError, SyntaxError):
        return None


def divides_by(function: Any, number: int) -> bool:
    """Whether the function's source divides something by this literal."""
    tree = syntax(function)
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, (ast.BinOp, ast.AugAssign)) and isinstance(node.op, ast.Div):
            divisor = node.right if isinstance(node, ast.BinOp) else node.value
            if isinstance(divisor, ast.Constant) and divisor.value == number:
                return True
    return False


def loss_calls(function: Any) -> list[ast.Call]:
    """The calls of `self.loss_function` in a function."""
    tree = syntax(function) if mentions(function, "loss_function") else None
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call)) if tree else ()
    return [call for call in calls if ast.unparse(call.func) == "self.loss_function"]


def loss_forward(model_class: type) -> Any:
    """The `forward` of a model class, or of its nearest parent, that calls `self.loss_function`; or None."""
    forwards = (vars(parent).get("forward") for parent in model_class.__mro__)
    return next((forward for forward in forwards if mentions(forward, "loss_function")), None)
