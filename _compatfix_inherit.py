"""compatfix.pth imports this in a child of a process that has called `apply()`.

Most children never use transformers, so it imports nothing until one does: that would be slow, and hide their own
modules.
"""

import os
import sys

_LIBRARIES = ("transformers", "accelerate", "peft", "trl")


class _Waiter:
    def find_spec(self, name: str, *_: object) -> object:
        if name not in _LIBRARIES:
            return None
        wake()
        from importlib.util import find_spec

        return find_spec(name)  # through the import hooks that have just been added


def wake() -> None:
    """Apply the parent's fixes, unless this process has made its own choice."""
    if any(isinstance(finder, _Waiter) for finder in sys.meta_path):
        # A new list, as an import may be reading the old one.
        sys.meta_path = [finder for finder in sys.meta_path if not isinstance(finder, _Waiter)]
        from compatfix.core import startup, state

        if "COMPATFIX_INHERIT" in os.environ and not state.process.wanted:
            startup.inherit()


sys.meta_path.insert(0, _Waiter())  # type: ignore[arg-type]
