"""Today's flags and config keys for the HfArgumentParser of an earlier release."""

from __future__ import annotations

import argparse
import sys
from typing import Any

from compatfix.core.patching import Patcher
from compatfix.errors import OldArgumentError
from compatfix.legacy import later

_CALLER = "HfArgumentParser"


def _rows(parser: Any) -> dict[str, later.Added]:
    """Those that no class of the parser has as a field of its own."""
    claimed = {action.dest for action in parser._actions} - {later.FRACTION.new}
    rows = {name: row for cls in parser.dataclass_types for name, row in later.rows_of(cls).items()}
    return {name: row for name, row in rows.items() if name not in claimed}


def _number(word: str) -> Any:
    try:
        return float(word)
    except ValueError:
        return word


def _parse_known_args(stock: Any, parser: Any, /, args: Any = None, namespace: Any = None) -> Any:
    """Each flag is given to the parser under its earlier name, so that upstream converts and checks its value."""
    rows, words = _rows(parser), list(sys.argv[1:] if args is None else args)
    for index, word in enumerate(words):
        name, equals, text = word.removeprefix("--").partition("=")
        row = rows.get(name.replace("-", "_")) if word.startswith("--") else None
        is_next = not equals and index + 1 < len(words) and not words[index + 1].startswith("--")
        text = words[index + 1] if is_next else text
        if row and later.concerns(row, _number(text)):
            value = {later.FRACTION.new: _number(text), "include_for_metrics": [text]}.get(row.new, text)
            try:
                value = later.translated({row.new: row}, {row.new: value}, _CALLER)[row.old]
            except OldArgumentError as refusal:
                parser.error(str(refusal))
            words[index] = f"--{row.old}={value}" if equals else f"--{row.old}"
            if is_next:
                words[index + 1] = str(value)
    return stock(parser, words, namespace)


def _parse_dict(stock: Any, parser: Any, /, args: Any, *rest: Any, **kwargs: Any) -> Any:
    return stock(parser, later.translated(_rows(parser), args, _CALLER), *rest, **kwargs)


def install(patcher: Patcher, parser_class: type[argparse.ArgumentParser]) -> None:
    """TRL's parser inherits both methods."""
    patcher.wrap(parser_class, "parse_known_args", _parse_known_args)
    patcher.wrap(parser_class, "parse_dict", _parse_dict, takes=("args",))
