"""The one place where a number gives a prepared result to an operator.

Before transformers 5.3, Trainer works out its total steps and where to resume in local variables of one long method,
which no wrapper can reach. For those statements an attribute holds a number whose operators return the right result.
The plain number is put back as soon as they have run, and `verify` raises if a release did not run them.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from compatfix.core.patching import Shadow
from compatfix.errors import PatchError


def number(plain: float, used: Callable[[str], None] = lambda name: None, **results: float) -> float:
    """Equal to `plain`, but each operator that is named, such as `__mod__`, returns its result and calls `used`."""

    def operate(name: str, other: object) -> float:
        used(name)
        return results[name]

    operators = {name: staticmethod(partial(operate, name)) for name in results}
    return type("Preset", (type(plain),), operators)(plain)  # type: ignore[no-any-return]


class Preset(Shadow):
    """A context in which an attribute is such a number, until each of the operators has been used."""

    __slots__ = ("_fix_id", "_unused")

    def __init__(self, fix_id: str, owner: object, name: str, **results: float) -> None:
        super().__init__(owner, name, number(getattr(owner, name), self._used, **results))
        self._fix_id, self._unused = fix_id, set(results)

    def _used(self, operator: str) -> None:
        self._unused.discard(operator)
        if not self._unused:
            self.__exit__()

    def verify(self) -> None:
        """Call it once Trainer should have used the number."""
        if self._unused:
            raise PatchError(
                f"this Trainer does not use {self.name} as the tested releases do, so {self._fix_id} had no effect. "
                f"To train without that fix, set COMPATFIX_EXCLUDE={self._fix_id}."
            )
