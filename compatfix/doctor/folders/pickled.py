"""Reads `training_args.bin` without unpickling it.

pickletools lists the opcodes. The few that build plain data are followed, and a class or function stays a name. So
nothing is imported or called, and no key but a string is hashed.
"""

from __future__ import annotations

import io
import pickletools
import warnings
import zipfile
from dataclasses import dataclass, field
from typing import Any

from compatfix.source.files import BadInput

MAX_PICKLE = 2**20  # bytes; those of real runs have a few thousand

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_SEQUENCES = ("EMPTY_LIST", "EMPTY_TUPLE", "LIST", "TUPLE", "TUPLE1", "TUPLE2", "TUPLE3")
_GETATTR = ("builtins.getattr", "__builtin__.getattr")
_LEGACY_PICKLES = 4  # before torch 1.6, three small ones come first


@dataclass(eq=False)
class Instance:
    """An object that is not made: the name of its class, the arguments that it would get, and its attributes."""

    name: str = ""
    given: list[Any] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)


def plain(value: Any) -> Any:
    """An object's attributes, or the value of an enum's member or a device. Plain data stays as it is."""
    if not isinstance(value, Instance):
        return value
    texts = [one for one in value.given if isinstance(one, str)]
    return texts[0] if texts and not value.attributes else value.attributes


def arguments(data: bytes, name: str) -> Instance:
    """The TrainingArguments in a file's content. No error quotes the file, since it may hold a token."""
    try:
        if data.startswith(b"PK"):
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                (member,) = (one for one in archive.infolist() if one.filename.rpartition("/")[2] == "data.pkl")
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise ValueError("only these are read a part at a time")
                with archive.open(member) as content:
                    data = content.read(MAX_PICKLE + 1)
        if len(data) > MAX_PICKLE:
            raise BadInput(f"{name}: its pickle is larger than the limit of {MAX_PICKLE // 2**20} MiB")
        stream = io.BytesIO(data)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of escapes in its strings
            for _ in range(_LEGACY_PICKLES):
                found = _load(stream)
                found = Instance(attributes=found) if isinstance(found, dict) else found
                if isinstance(found, Instance) and "gradient_accumulation_steps" in found.attributes:
                    return found
        raise ValueError("no arguments")
    except BadInput:
        raise
    except Exception:  # zipfile, zlib and pickletools each have several kinds
        raise BadInput(f"{name}: it is damaged, or holds no TrainingArguments. Move it away to go on") from None


def _load(stream: io.BytesIO) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(stream):
        if opcode.name == "MARK":
            marks.append(len(stack))
        elif opcode.name.endswith("PUT") or opcode.name == "MEMOIZE":
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif opcode.name.endswith("GET"):
            stack.append(memo[argument])
        else:
            before = opcode.stack_before
            marked = pickletools.markobject in before
            start = marks.pop() - before.index(pickletools.markobject) if marked else len(stack) - len(before)
            taken, stack[start:] = stack[start:], []
            if opcode.name == "STOP":
                return taken[0]
            stack += [_result(opcode.name, argument, taken)] * len(opcode.stack_after)
    return None


def _result(opcode: str, argument: Any, taken: list[Any]) -> Any:
    if opcode in _CONSTANTS:
        return _CONSTANTS[opcode]
    if opcode in _SEQUENCES:
        return taken
    if opcode in ("EMPTY_DICT", "DICT", "SETITEM", "SETITEMS"):
        target = taken.pop(0) if opcode.startswith("SET") else {}
        entries = target.attributes if isinstance(target, Instance) else target
        entries.update((key, value) for key, value in zip(taken[::2], taken[1::2]) if isinstance(key, str))
        return target
    if opcode in ("APPEND", "APPENDS", "ADDITEMS", "DUP"):
        if isinstance(taken[0], list):
            taken[0] += taken[1:]
        return taken[0]
    if opcode in ("GLOBAL", "STACK_GLOBAL"):
        return Instance(".".join(one[:200] for one in taken or argument.split()))
    if opcode == "REDUCE" and taken[0].name in _GETATTR:
        return _member(*taken[1])
    if opcode in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
        return Instance(taken[0].name, taken[1][:4] if isinstance(taken[1], list) else [])
    if opcode == "BUILD":
        if isinstance(taken[1], dict):
            taken[0].attributes = taken[1]
        return taken[0]
    return Instance() if taken or argument is None else argument


def _member(owner: Any, name: str) -> Instance:
    """Early releases of Python 3.11 pickle an enum's member by its name, and the others by its value.

    accelerate's values are the names. transformers' are those in lower case, but for some optimizers and schedules
    whose value only adds a word.
    """
    kind = owner.name if isinstance(owner, Instance) else ""
    return Instance(kind, [name if kind.startswith("accelerate.") else name.lower()])
