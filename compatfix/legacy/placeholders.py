"""What stands for a name that cannot be restored, so that a library which only imports it still loads."""

from __future__ import annotations

from functools import cache
from typing import Any, NoReturn


class _Removed(type):
    """It can be subclassed, and nothing is an instance of it. Any other use raises, saying what to do."""

    def __call__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise ImportError(cls._refusal)

    def __getattr__(cls, name: str) -> Any:
        raise AttributeError(cls._refusal)


@cache
def of(path: str, refusal: str) -> type:
    """Always the same one for a path."""
    module, _, name = path.partition(":")
    return _Removed(name, (), {"_refusal": refusal, "__module__": module, "__doc__": refusal})
