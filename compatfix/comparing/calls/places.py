"""Where in the program a call was made. This only labels a call in a record: no fix reads the stack."""

from __future__ import annotations

import inspect
import linecache
import os
import sysconfig
import traceback
from types import FrameType, TracebackType
from typing import NamedTuple

_STANDARD, _START = sysconfig.get_path("stdlib") + os.sep, os.getcwd() + os.sep
_LIBRARIES = ("compatfix", "transformers", "torch", "accelerate", "peft", "trl", "wrapt")
# How these call a tokenizer or a model changes between releases, and only their results concern the program.
_INTERNAL = (
    *("trl.", "transformers.trainer", "transformers.generation"),
    *("transformers.tokenization_", "transformers.processing_", "transformers.convert_"),
)
OWN, OTHER, LIBRARY, PIPELINE, INTERNAL = range(5)  # whose code a file is
_owners: dict[str, int] = {}


class Place(NamedTuple):
    """The program's innermost line. The line that called its function, and pytest's test, tell its uses apart."""

    file: str
    line: int
    caller: tuple[str, int] | None
    test: str | None
    by_pipeline: bool

    def __str__(self) -> str:
        return f"{self.file.removeprefix(_START).rpartition('-packages' + os.sep)[2]}:{self.line}"

    def source(self) -> str:
        """What still names the place after lines above it were edited."""
        lines = [linecache.getline(*at).strip() for at in ((self.file, self.line), self.caller) if at]
        return f"{lines} {self.test}"


def _owner(frame: FrameType) -> int:
    file, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
    if module.startswith(_INTERNAL):
        return INTERNAL
    if module.startswith("transformers.pipelines"):
        return PIPELINE
    if module.partition(".")[0] in _LIBRARIES or file.startswith("<frozen"):
        return LIBRARY
    if "-packages" + os.sep in file or module.startswith("transformers_modules"):
        return OTHER
    is_launcher = os.path.dirname(file) == sysconfig.get_path("scripts")
    return LIBRARY if is_launcher or file.startswith(_STANDARD) else OWN


def of_crash(trace: TracebackType | None) -> str:
    """The program's innermost line in a traceback, if it has one."""
    own = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(trace) if _owner(frame) == OWN]
    return str(Place(*own[-1], None, None, False)) if own else ""


def here() -> Place | None:
    """None for a library's call to itself. In an installed program, it is the nearest line outside the libraries."""
    frame, own, other, by_pipeline = inspect.currentframe(), list[tuple[str, int]](), None, False
    while frame and len(own) < 2:
        file = frame.f_code.co_filename
        if (owner := _owners.get(file)) is None:
            owner = _owners[file] = _owner(frame)
        if owner == OWN:
            own.append((file, frame.f_lineno))
        elif owner == INTERNAL and not own:
            return None
        elif owner == OTHER:
            other = other or (file, frame.f_lineno)
        elif owner == PIPELINE and not own:
            by_pipeline = True
        frame = frame.f_back
    file, line = own[0] if own else other or ("a thread", 0)
    return Place(file, line, own[1] if own[1:] else None, os.environ.get("PYTEST_CURRENT_TEST"), by_pipeline)
