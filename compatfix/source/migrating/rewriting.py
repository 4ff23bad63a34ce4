"""Makes the edits with libcst. Only the calls and imports concerned are parsed, so all else stays as it is, byte for
byte.
"""

from __future__ import annotations

import ast
import io
import re
from collections import deque
from itertools import accumulate
from typing import Any, TypeVar

import libcst as cst

from compatfix.source.migrating.changes import AttributeEdit, CallEdit, Change, Edit, ImportEdit

_TIGHT = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
_SPACED = cst.Comma(whitespace_after=cst.SimpleWhitespace(" "))
Item = TypeVar("Item", cst.Arg, cst.ImportAlias)


def _name_of(argument: cst.Arg) -> str:
    return argument.keyword.value if argument.keyword else ""


def _following(item: cst.Arg | cst.ImportAlias) -> Any:
    """The whitespace after it, which holds its comment."""
    return (
        item.comma.whitespace_after
        if isinstance(item.comma, cst.Comma)
        else getattr(item, "whitespace_after_arg", cst.SimpleWhitespace(""))
    )


def _has_comment(space: Any) -> bool:
    return "#" in cst.Module([]).code_for_node(space)


def _followed_by(item: Item, space: Any, has_comma: bool) -> Item:
    nothing: dict[str, Any] = (
        {"whitespace_after_arg": cst.SimpleWhitespace("") if has_comma else space} if isinstance(item, cst.Arg) else {}
    )
    return item.with_changes(
        comma=cst.Comma(whitespace_after=space) if has_comma else cst.MaybeSentinel.DEFAULT, **nothing
    )


def _joined(first: Any, second: Any) -> Any:
    """The whitespace before a dropped item and after it, as one. Every comment stays."""
    if not _has_comment(first):
        return second if _has_comment(second) or isinstance(second, cst.ParenthesizedWhitespace) else first
    if not isinstance(second, cst.ParenthesizedWhitespace):
        return first
    own_line = [cst.EmptyLine(whitespace=first.last_line, comment=second.first_line.comment)] * bool(
        second.first_line.comment
    )
    return first.with_changes(
        empty_lines=[*first.empty_lines, *own_line, *second.empty_lines], last_line=second.last_line
    )


def _without(items: list[Item], lead: Any, place: int) -> tuple[list[Item], Any]:
    """`lead` is the whitespace before the first."""
    gone, is_last = items.pop(place), place == len(items)
    before, after = _following(items[place - 1]) if place else lead, _following(gone)
    space = after if is_last and not _has_comment(before) else _joined(before, after)
    if not place:
        return items, space if _has_comment(space) or is_last or _has_comment(after) else lead
    items[place - 1] = _followed_by(items[place - 1], space, not is_last or isinstance(gone.comma, cst.Comma))
    return items, lead


def _with(items: list[cst.Arg], lead: Any, added: cst.Arg) -> list[cst.Arg]:
    """On a line of its own if the last one is."""
    if not items:
        return [added]
    between: Any
    last, before = items[-1], _following(items[-2]) if items[1:] else lead
    after, has_comma = _following(last), isinstance(last.comma, cst.Comma)
    if isinstance(last.value, cst.GeneratorExp) and not last.value.lpar:
        last = last.with_changes(value=last.value.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()]))
    if isinstance(before, cst.ParenthesizedWhitespace) and isinstance(after, cst.ParenthesizedWhitespace):
        bare = after.with_changes(first_line=cst.TrailingWhitespace(newline=after.first_line.newline), empty_lines=[])
        between, after = after.with_changes(last_line=before.last_line), bare
    else:
        between = _SPACED.whitespace_after
    return [*items[:-1], _followed_by(last, between, True), _followed_by(added, after, has_comma)]


def _call(call: cst.Call, edit: CallEdit) -> cst.Call:
    items, lead = list(call.args), call.whitespace_before_args
    for place in reversed([place for place, argument in enumerate(items) if _name_of(argument) in edit.drop]):
        items, lead = _without(items, lead, place)
    items = [
        item.with_changes(keyword=cst.Name(edit.rename[_name_of(item)])) if _name_of(item) in edit.rename else item
        for item in items
    ]
    for name, source in edit.add.items():
        items = _with(items, lead, cst.Arg(cst.parse_expression(source), cst.Name(name), _TIGHT))
    function = cst.ensure_type(call.func, cst.Attribute).value if edit.calls_receiver else call.func
    return call.with_changes(func=function, args=items, whitespace_before_args=lead)


def _expression(text: str, edits: list[Edit], newline: str) -> str:
    module = cst.parse_module(f"({text})", cst.PartialParserConfig(default_newline=newline))
    node: Any = cst.ensure_type(cst.ensure_type(module.body[0], cst.SimpleStatementLine).body[0], cst.Expr).value
    for edit in edits:
        if isinstance(edit, CallEdit):
            node = _call(node, edit)
        elif isinstance(edit, AttributeEdit):
            node = node.with_changes(attr=cst.Name(edit.name))
    suffix = "".join(edit.suffix for edit in edits if isinstance(edit, CallEdit))
    return module.code_for_node(node)[1:-1] + suffix


def _import(text: str, edits: list[ImportEdit], between: str, newline: str) -> str:
    """A name that moves keeps its spelling in the file, through `as`."""
    module = cst.parse_module(text, cst.PartialParserConfig(default_newline=newline))
    node: Any = cst.ensure_type(module.body[0], cst.SimpleStatementLine).body[0]
    items, lead = list(node.names), node.lpar.whitespace_after if node.lpar else cst.SimpleWhitespace("")
    homes: dict[str, list[str]] = {}
    for edit in edits:
        place = next(place for place, alias in enumerate(items) if alias.evaluated_name == edit.old)
        bound = items[place].evaluated_alias or edit.old
        homes.setdefault(edit.module, []).append(edit.name if bound == edit.name else f"{edit.name} as {bound}")
        if node.rpar and place == len(items) - 1 and not isinstance(items[place].comma, cst.Comma):
            items[place] = items[place].with_changes(comma=cst.Comma(whitespace_after=node.rpar.whitespace_before))
            node = node.with_changes(rpar=cst.RightParen())
        items, lead = _without(items, lead, place)
    statements = [f"from {home} import {', '.join(names)}" for home, names in homes.items()]
    if not items:
        return between.join([*re.findall("#.*?(?=\r|\n)", text), *statements])
    kept = node.with_changes(names=items, **({"lpar": cst.LeftParen(lead)} if node.lpar else {}))
    return between.join([*statements, module.code_for_node(kept)])


class _Text:
    """Finds a node's characters. `ast` counts columns in bytes of UTF-8."""

    def __init__(self, text: str) -> None:
        self.text, self.lines = text, split(text)
        self.starts = [0, *accumulate(map(len, self.lines))]
        self.newline = next((line[len(line.rstrip("\r\n")) :] for line in self.lines), "") or "\n"

    def _offset(self, line: int, column: int) -> int:
        return self.starts[line - 1] + len(self.lines[line - 1].encode()[:column].decode())

    def span(self, node: Any) -> tuple[int, int]:
        return self._offset(node.lineno, node.col_offset), self._offset(node.end_lineno, node.end_col_offset)

    def before_statement(self, node: Any) -> str:
        """What separates another statement from this one."""
        start = self.text[self.starts[node.lineno - 1] : self.span(node)[0]]
        return "; " if start.strip() else self.newline + start


def split(text: str) -> list[str]:
    """Into lines with their ends, as Python does. `str.splitlines` would also split at a form feed."""
    return io.StringIO(text, newline="").readlines()


def rewritten(text: str, changes: list[Change], needs_before: ast.stmt | None) -> str:
    """Of one file or cell. An import that an edit needs goes before the given statement."""
    source, by_node = _Text(text), dict[ast.AST, list[Edit]]()
    for change in changes:
        by_node.setdefault(change.node, []).extend([] if change.edit is None else [change.edit])
    spans = sorted(((source.span(node), node) for node in by_node), key=lambda pair: (pair[0][0], -pair[0][1]))
    waiting = deque(spans)

    def between(start: int, end: int) -> str:
        """With the edits inside it made, the inner ones first."""
        parts = []
        while waiting and waiting[0][0][1] <= end:
            (first, last), node = waiting.popleft()
            inner, edits = between(first, last), by_node[node]
            if isinstance(node, ast.ImportFrom):
                imports = [edit for edit in edits if isinstance(edit, ImportEdit)]
                inner = _import(inner, imports, source.before_statement(node), source.newline)
            else:
                inner = _expression(inner, edits, source.newline)
            parts += [text[start:first], inner]
            start = last
        return "".join([*parts, text[start:end]])

    needs = sorted({edit.needs for edits in by_node.values() for edit in edits if isinstance(edit, CallEdit)} - {""})
    cut = source.span(needs_before)[0] if needs and needs_before else 0
    added = "".join(statement + source.before_statement(needs_before) for statement in needs) if needs_before else ""
    return between(0, cut) + added + between(cut, len(text))
