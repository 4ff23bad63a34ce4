"""What becomes of a name or a keyword that the new releases refuse. The rows are those of the shims' tables."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from compatfix.legacy import names, renames
from compatfix.source.blockers import Blocker
from compatfix.source.migrating.changes import (
    AttributeEdit,
    CallEdit,
    ImportEdit,
    Proposal,
    constant,
    is_open,
    keywords,
    literal,
)
from compatfix.source.migrating.context import File

_ADAMW = {"eps": 1e-6, "weight_decay": 0.0}  # transformers' defaults; torch has 1e-8 and 0.01
_ENCODING = ("encode_plus", "batch_encode_plus")
_SAME_ATTRIBUTE = {
    "tokenizer": "processing_class",
    "evaluation_strategy": "eval_strategy",
    "no_cuda": "use_cpu",
    "max_seq_length": "max_length",
}


def by_hand(blocker: Blocker, reason: str = "") -> Proposal:
    """What to tell the user."""
    row = blocker.row
    since = (
        f"was removed or changed in {row.package} {row.since}"
        if row.since
        else f"is not in the installed {row.package}"
    )
    restored = " apply() restores it." if blocker.mended else ""
    return f"{row.name} {since}{reason and f', and {reason}'}. Today: {row.instead}.{restored}", None


def _of_import(blocker: Blocker, statement: ast.ImportFrom, file: File) -> Proposal:
    row, name = blocker.row.origin, blocker.row.alias
    if name == "AdamW" and _is_only_called(blocker.row.name, file):
        return "AdamW comes from torch.optim", ImportEdit(name, "torch.optim", name)
    if not isinstance(row, names.Name) or row.fate != names.MOVED or name == "*":
        return by_hand(blocker)
    module, _, new = row.target.partition(":")
    if ":" not in row.old and row.old != statement.module:  # a module that is imported as a name, or lies within one
        return by_hand(blocker)
    return f"{name} is now {module}.{new or name}", ImportEdit(name, module, new or name)


def _is_only_called(path: str, file: File) -> bool:
    """Passed on as a class, AdamW would get torch's defaults."""
    uses = [node for node in file.nodes if isinstance(node, ast.Name) and file.names.upstream_path(node) == path]
    calls = [call for use in uses if isinstance(call := file.parents[use], ast.Call) and call.func is use]
    return len(calls) == len(uses) and all(_takes_torchs(call) for call in calls)


def _takes_torchs(call: ast.Call) -> bool:
    return (
        not is_open(call)
        and len(call.args) <= 2
        and constant(keywords(call).get("correct_bias"), True if "correct_bias" not in keywords(call) else None) is True
    )


def adamw(call: ast.Call, file: File) -> Iterator[Proposal]:
    """For a call of the name whose import is rewritten."""
    path = file.names.upstream_path(call.func)
    is_lost = path.endswith(".AdamW") and file.crosses("4.50.0")
    if is_lost and isinstance(call.func, ast.Name) and _is_only_called(path, file):
        added = {name: literal(value) for name, value in _ADAMW.items() if name not in keywords(call)}
        dropped = keywords(call).keys() & {"correct_bias", "no_deprecation_warning"}
        text = (
            "AdamW keeps its eps and weight decay. torch adds eps after the "
            "bias correction, so tiny gradients move more"
        )
        yield text, CallEdit(drop=dropped, add=added)


def _of_keyword(blocker: Blocker, call: ast.Call, row: renames.Removed) -> Proposal:
    given = keywords(call)
    if row.old not in given:
        return by_hand(blocker, "it is in a dict")
    value, node = constant(given[row.old]), given[row.old]
    is_idle = value is None or (row.type is not object and value == row.default)
    is_harmless = not row.new and (
        row.harmless is renames.ANY and not row.advice or (row.harmless is not renames.ANY and value in row.harmless)
    )
    if is_idle or (is_harmless and not any(isinstance(part, (ast.Call, ast.NamedExpr)) for part in ast.walk(node))):
        return f"{row.old} has no effect, and is left out", CallEdit(drop=[row.old])
    if row.new == "quantization_config":
        return _quantization(blocker, call)
    if not row.new or row.new.startswith("args.") or is_open(call) and row.key:
        return by_hand(blocker)
    if row.old == "warmup_ratio" and isinstance(steps := constant(given.get(row.new)), int):  # a number of steps won
        edit = CallEdit(drop=[row.old]) if steps else CallEdit(drop=[row.new], rename={row.old: row.new})
        return "warmup_steps is also for a ratio", edit
    if row.new in given or sum(other.new == row.new for other in renames.ARGUMENTS if other.old in given) > 1:
        return by_hand(blocker, f"{row.new} is given too")
    text = f"{row.old} is now {row.new}"
    converts = row.convert(0.5) != 0.5
    if not row.key and (not converts if value is ... else row.convert(value) == value):
        return text, CallEdit(rename={row.old: row.new})
    if value is not ...:
        return text, CallEdit(
            drop=[row.old], add={row.new: literal({row.key: row.convert(value)} if row.key else row.convert(value))}
        )
    return by_hand(blocker, "its value is not written out")


def _quantization(blocker: Blocker, call: ast.Call) -> Proposal:
    """Only the plain switches. Further options belong in one config with them."""
    given = [row.old for row in renames.LOAD_MODEL if row.key and row.old in keywords(call)]
    if (
        "quantization_config" in keywords(call)
        or is_open(call)
        or given != [blocker.name]
        or constant(keywords(call)[given[0]]) is not True
    ):
        return by_hand(blocker)
    config = {"quantization_config": f"BitsAndBytesConfig({given[0]}=True)"}
    return f"{given[0]} moves into a config", CallEdit(
        drop=given, add=config, needs="from transformers import BitsAndBytesConfig"
    )


def _encoding(blocker: Blocker, call: ast.Call) -> Proposal:
    given = keywords(call)
    has_tokens = blocker.name == "encode_plus" and call.args and isinstance(call.args[0], (ast.List, ast.ListComp))
    if (
        has_tokens
        or len(call.args) > (2 if blocker.name == "encode_plus" else 1)
        or "pad_to_max_length" in given
        and (constant(given["pad_to_max_length"]) is not True or "max_length" not in given or "padding" in given)
    ):
        return by_hand(blocker)
    padding = {"padding": literal("max_length"), "truncation": literal(True)} if "pad_to_max_length" in given else {}
    added = {name: value for name, value in padding.items() if name not in given}
    edit = CallEdit({"batch_text_or_text_pairs": "text"}, ["pad_to_max_length"], added, calls_receiver=True)
    return f"{blocker.name} is now a call of the tokenizer", edit


def _of_attribute(blocker: Blocker, node: ast.Attribute, file: File) -> Proposal:
    row = blocker.row.origin
    if isinstance(row, renames.Removed) and node.attr in _SAME_ATTRIBUTE:
        return f"{node.attr} is now {_SAME_ATTRIBUTE[node.attr]}", AttributeEdit(_SAME_ATTRIBUTE[node.attr])
    if isinstance(row, names.Name) and row.fate == names.MOVED:
        module, _, new = row.target.partition(":")
        if new and module == file.names.upstream_path(node.value):
            return f"{node.attr} is now {new}", AttributeEdit(new)
    return by_hand(blocker)


def proposal(blocker: Blocker, file: File) -> tuple[ast.AST, Proposal]:
    """With the node that its edit is for."""
    node, row = blocker.node, blocker.row.origin
    if isinstance(node, ast.ImportFrom):
        return node, _of_import(blocker, node, file)
    if isinstance(node, ast.Call) and isinstance(row, renames.Removed):
        return node, _of_keyword(blocker, node, row)
    if not isinstance(node, ast.Attribute):
        return node, by_hand(blocker)
    if node.attr in _ENCODING and isinstance(call := file.parents[node], ast.Call) and call.func is node:
        return call, _encoding(blocker, call)
    return node, _of_attribute(blocker, node, file)
