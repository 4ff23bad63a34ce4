"""The one place where compatfix looks at a caller's frame.

Two things must hold of an attribute that upstream removed. `args.overwrite_output_dir` or `config.rope_theta` can be
read, as scripts of 2024 do; and `getattr(args, "warmup_ratio", mine)` gives `mine`, so that code which adapts to the
release is not misled. Python makes the same call for both. A plain mechanism would stop the first kind of program or
change the second, and only the calling code tells them apart.
"""

from __future__ import annotations

import dis
import sys
from functools import lru_cache
from types import CodeType


def would_raise() -> bool:
    """For a `__getattr__`: whether its caller says `thing.name`, and does not look ready for an AttributeError."""
    frame = sys._getframe(2)
    return _is_plain_read(frame.f_code, frame.f_lasti)


@lru_cache(maxsize=256)
def _is_plain_read(code: CodeType, offset: int) -> bool:
    steps = [step for step in dis.get_instructions(code) if step.offset <= offset]
    return steps[-1].opname in ("LOAD_ATTR", "LOAD_METHOD") and "AttributeError" not in code.co_names
