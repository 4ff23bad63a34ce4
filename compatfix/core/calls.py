"""One call of an upstream function, with its arguments by name, and what a fix may change in it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple, TypeVar

from compatfix.core import functions, guard

T = TypeVar("T")
ABSENT: Any = object()  # as an argument's value, it takes the argument away

# The proofs that allow a fix to act on a call.
RAISES = "upstream raises, or would"
CONTRADICTS = "the result contradicts the user's own file or argument"
ARITHMETIC = "the code that runs is a tested library's own, and it is wrong"
SAME_RESULT = "the result is the same, with less work"


class Call:
    """`call["name"]` is an argument, passed by position or by keyword; None if it was not. `args` begins with self."""

    result: Any = None  # once upstream has returned

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.cleanup: ExitStack[Any] = ExitStack()

    @property
    def instance(self) -> Any:
        """The object or the class whose method is called."""
        return self.args[0]

    def _by_position(self) -> list[str]:
        is_bound = hasattr(self.function, "__self__")
        return functions.parameters(self.function)[is_bound:][: len(self.args)]

    def named(self) -> dict[str, Any]:
        """All that were passed."""
        return {**dict(zip(self._by_position(), self.args)), **self.kwargs}

    def __getitem__(self, name: str) -> Any:
        return self.named().get(name)

    def __setitem__(self, name: str, value: Any) -> None:
        if name in (names := self._by_position()):
            place = names.index(name)
            self.args = (*self.args[:place], None if value is ABSENT else value, *self.args[place + 1 :])
        elif value is ABSENT:
            self.kwargs.pop(name, None)
        else:
            self.kwargs[name] = value

    def enter(self, context: AbstractContextManager[T]) -> T:
        """Enter a context, which is left when upstream's function returns."""
        return self.cleanup.enter_context(context)

    def run(self) -> Any:
        """Call the function with the arguments as they are now."""
        return self.function(*self.args, **self.kwargs)

    def vary(self, **arguments: Any) -> Any:
        """Call upstream's function with other arguments, for a result that is not this call's."""
        with guard.users_code():
            return getattr(self.function, "__wrapped__", self.function)(**{**self.named(), **arguments})


class Edit(NamedTuple):
    """What a fix has found that a call needs. The gate makes the changes in this order, and undoes them if one fails.

    With `was` and `now`, the user is told. `assign` lists lasting changes as an object or a dict, a name and a value.
    `action` is for a change that has no such form, and cannot be undone.
    """

    proof: str
    was: str = ""
    now: str = ""
    arguments: Mapping[str, Any] = {}
    result: Any = ABSENT
    assign: Iterable[tuple[Any, Any, Any]] = ()
    during: Iterable[AbstractContextManager[Any]] = ()
    action: Callable[[], object] | None = None


def keywords_instead(call: Call, keywords: Mapping[str, Any]) -> Edit | None:
    """The edit that gives a call these keywords for ones that upstream would reject. None if they are the same."""
    gone = dict.fromkeys(call.kwargs.keys() - keywords.keys(), ABSENT)
    is_same = not gone and all(call.kwargs.get(name, ABSENT) is value for name, value in keywords.items())
    return None if is_same else Edit(RAISES, arguments={**gone, **keywords})
