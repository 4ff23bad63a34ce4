"""The one place where compatfix looks at a caller's frame.

Two things must hold of an argument that upstream removed. `args.overwrite_output_dir` can be read although it was
not given, as transformers' example scripts of 2024 do; and `getattr(args, "warmup_ratio", mine)` gives `mine`, so
that code which adapts to the release is not misled. Python makes the same call for both. A plain mechanism would stop
the first kind of program or change the second, and only the calling instruction tells them apart.
"""

from __future__ import annotations

import dis
import sys


def is_plain_read() -> bool:
    """For a `__getattr__`: whether its caller says `thing.name`, rather than asking with `hasattr` or `getattr`."""
    frame = sys._getframe(2)
    steps = [step for step in dis.get_instructions(frame.f_code) if step.offset <= frame.f_lasti]
    return steps[-1].opname in ("LOAD_ATTR", "LOAD_METHOD")
