"""The one place where compatfix looks at a caller's frame.

Two things must hold of an attribute that upstream removed. `args.overwrite_output_dir` or `config.rope_theta` can be
read, as scripts of 2024 do; and `getattr(args, "warmup_ratio", mine)` gives `mine`, so that code which adapts to the
release is not misled. Python makes the same call for both. A plain mechanism would stop the first kind of program or
change the second, and only the calling code tells them apart.
"""

from __future__ import annotations

import dis
import sys
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FrameType


def would_raise() -> bool:
    """For a `__getattr__`: whether its caller says `thing.name`, and does not look ready for an AttributeError."""
    frame = sys._getframe(2)
    return _is_plain_read(frame.f_code, frame.f_lasti)


@lru_cache(maxsize=256)
def _is_plain_read(code: CodeType, offset: int) -> bool:
    return _operation(code, offset) in ("LOAD_ATTR", "LOAD_METHOD") and "AttributeError" not in code.co_names


def _operation(code: CodeType, offset: int) -> str:
    return [step for step in dis.get_instructions(code) if step.offset <= offset][-1].opname


def is_unguarded_import() -> bool:
    """For a failed lookup in a module: whether the code asks for the name plainly, and not inside a `try`.

    Code that picks its branch by catching the error, or by `hasattr`, must still find the name missing.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame and _is_machinery(frame):
        if frame.f_code.co_name in ("_handle_fromlist", "find_spec") and frame.f_globals["__name__"].startswith(
            "importlib"
        ):
            return False
        frame = frame.f_back
    if frame is None or _operation(frame.f_code, frame.f_lasti) not in (
        "IMPORT_FROM",
        "IMPORT_NAME",
        "LOAD_ATTR",
        "LOAD_METHOD",
    ):
        return False
    if _tries(frame.f_code.co_filename) is None or _around(frame):
        return False
    while frame := frame.f_back:  # a module or a helper may be optional as a whole
        for handlers in () if _is_machinery(frame) else _around(frame):
            is_importing = _operation(frame.f_code, frame.f_lasti) == "IMPORT_NAME"
            if any(is_importing or "ImportError" in caught or "ModuleNotFound" in caught for caught in handlers):
                return False
    return True


def _around(frame: FrameType) -> list[list[str]]:
    """For each `try` that the frame is in: what those of its handlers catch that do not end by raising."""
    tries = _tries(frame.f_code.co_filename) or ()
    return [handlers for first, last, handlers in tries if first <= (frame.f_lineno or 0) <= last]


def _is_machinery(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    is_lazy_module = module == "transformers.utils.import_utils"
    return is_lazy_module or module.startswith(("importlib", "compatfix.core.", "compatfix.legacy.imports", "wrapt"))


@lru_cache(maxsize=64)
def _tries(file: str) -> list[tuple[int, int, list[str]]] | None:
    """None for code without source, as on a command line."""
    import ast
    import linecache

    def caught(block: ast.Try | ast.With) -> list[str]:
        if isinstance(block, ast.With):
            return [ast.dump(block.items[0])]
        falling_back = (handler for handler in block.handlers if not isinstance(handler.body[-1], ast.Raise))
        return [ast.dump(handler.type) if handler.type else "" for handler in falling_back]

    with suppress(SyntaxError, ValueError):
        if source := "".join(linecache.getlines(file)):
            blocks = [node for node in ast.walk(ast.parse(source)) if isinstance(node, (ast.Try, ast.With))]
            return [
                (block.body[0].lineno, block.body[-1].end_lineno or 0, caught(block))
                for block in blocks
                if (block.handlers if isinstance(block, ast.Try) else "suppress" in ast.dump(block.items[0]))
            ]
    return None
