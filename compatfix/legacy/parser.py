"""Old flags and config keys for HfArgumentParser.

The flags are taken off the command line rather than added to the parser, so `--help`, abbreviations and a script's
own flags of the same name stay as they are.
"""

from __future__ import annotations

import argparse
import dataclasses
import sys
from collections.abc import Container
from typing import Any

from compatfix.core import messages
from compatfix.core.patching import Patcher, Proxy, Shadow
from compatfix.errors import OldArgumentError
from compatfix.legacy.arguments import remember
from compatfix.legacy.classes import earlier_defaults, rows_of
from compatfix.legacy.renames import Removed, translate

_CALLER = "HfArgumentParser"
_CONFIGURED = "_compatfix_old_keys"
_CONFIGURED_KEYS = "_compatfix_keys"
_TAKEN = "_compatfix_old_flags"


def _flag(text: str) -> bool:
    from transformers.hf_argparser import string_to_bool

    return bool(string_to_bool(text))


def install(patcher: Patcher, parser_class: Any) -> None:
    """Teach HfArgumentParser or TRL's parser the old names of the classes that it fills."""

    def unclaimed(parser: Any) -> dict[str, Removed]:
        rows = {name: row for cls in parser.dataclass_types for name, row in rows_of(cls).items()}
        claimed = {field.name for cls in parser.dataclass_types for field in dataclasses.fields(cls)}
        claimed |= {action.dest for action in parser._actions}
        return {name: row for name, row in rows.items() if name not in claimed}

    def defaults(parser: Any, old: dict[str, Any], given: Container[str]) -> dict[str, Any]:
        return {
            name: value for cls in parser.dataclass_types for name, value in earlier_defaults(cls, old, given).items()
        }

    def parse_known_args(stock: Any, parser: Any, /, args: Any = None, namespace: Any = None) -> Any:
        own = unclaimed(parser)
        flags = argparse.ArgumentParser(parser.prog, add_help=False, allow_abbrev=False)
        for name, row in own.items():
            spellings = {f"--{name}", f"--{name.replace('_', '-')}"} - set(parser._option_string_actions)
            kind: Any = {"type": _flag, "nargs": "?", "const": True} if row.type is bool else {}
            if spellings:
                flags.add_argument(
                    *spellings,
                    dest=name,
                    default=argparse.SUPPRESS,
                    **{"type": row.type if row.type in (int, float) else str, **kind},
                )
        old, words = flags.parse_known_args(sys.argv[1:] if args is None else args)
        if not vars(old):
            return stock(parser, args, namespace)
        parsed, rest = stock(parser, words, namespace)
        typed = {word[2:].partition("=")[0].replace("-", "_") for word in words if word.startswith("--")}
        for name, value in vars(old).items():
            given = {new: value for new, value in vars(parsed).items() if new in typed}
            translated = translate(own[name], value, given, _CALLER)
            vars(parsed).update(translated)
            typed.update(translated)
        configured = vars(parser).get(_CONFIGURED_KEYS, ())
        vars(parsed).update(defaults(parser, vars(old), {*typed, *configured}))
        vars(parser).get(_TAKEN, {}).update(vars(old))
        return parsed, rest

    def parse_args_into_dataclasses(stock: Any, parser: Any, /, *args: Any, **kwargs: Any) -> Any:
        old: dict[str, Any] = dict(vars(parser).get(_CONFIGURED, {}))
        with Shadow(parser, _TAKEN, old):
            return _remembering(stock(parser, *args, **kwargs), old)

    def split(parser: Any, given: Any, lenient: bool = False) -> tuple[dict[str, Any], dict[str, Any]]:
        """The keys in their new form, and the old ones. If `lenient`, one without a successor is an extra key."""
        own = unclaimed(parser)
        old = {name: value for name, value in given.items() if name in own}
        new = {name: value for name, value in given.items() if name not in own}
        for name, value in old.items():
            try:
                new.update(translate(own[name], value, new, _CALLER))
            except OldArgumentError as refusal:
                if not lenient or own[name].new:
                    raise
                messages.say_once(str(refusal))
        return {**defaults(parser, old, new), **new}, old

    def parse_dict(stock: Any, parser: Any, /, args: Any, allow_extra_keys: bool = False) -> Any:
        new, old = split(parser, args, allow_extra_keys)
        return _remembering(stock(parser, new, allow_extra_keys), old)

    def set_defaults_with_config(stock: Any, parser: Any, /, **config: Any) -> Any:
        new, old = split(parser, config)
        vars(parser).update({_CONFIGURED: old, _CONFIGURED_KEYS: set(new)})
        return stock(parser, **new)

    for wrapper in (parse_known_args, parse_args_into_dataclasses, parse_dict, set_defaults_with_config):
        if hasattr(parser_class, wrapper.__name__) and not isinstance(getattr(parser_class, wrapper.__name__), Proxy):
            patcher.wrap(parser_class, wrapper.__name__, wrapper)


def _remembering(outputs: Any, old: dict[str, Any]) -> Any:
    for output in outputs:
        if rows := rows_of(type(output)):
            remember(output, {name: value for name, value in old.items() if name in rows})
    return outputs
