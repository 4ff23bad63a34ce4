"""Text that fits a terminal and is safe to show on one."""

from __future__ import annotations

import os
import re
import shutil
import sys
import textwrap

_COLOURS = {"bold": "1", "red": "31", "green": "32", "yellow": "33"}
_CREDENTIALS = re.compile(r"(?<=://)\S*@(?=[^\s@]*[./:])|(?<=://)[^\s/]*@")
_QUERY = re.compile(r"(://[^\s?]*)\?\S*")


def printable(text: str) -> str:
    """The text without the credentials of any URL in it, and with control characters escaped."""
    text = _QUERY.sub(r"\1", _CREDENTIALS.sub("", text))
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)


def show(text: str = "", indent: int = 0, colour: str = "", hanging: int = 0) -> None:
    """Print a paragraph, wrapped to the terminal."""
    margin = " " * indent
    wrapped = textwrap.fill(
        printable(text),
        max(min(shutil.get_terminal_size().columns, 110), 30),
        initial_indent=margin,
        subsequent_indent=margin + " " * hanging,
        break_long_words=False,
        break_on_hyphens=False,
    )
    _print(wrapped, colour)


def _print(text: str, colour: str) -> None:
    """In colour only on a terminal."""
    coloured = colour and sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    print(f"\x1b[{_COLOURS[colour]}m{text}\x1b[0m" if coloured else text)
