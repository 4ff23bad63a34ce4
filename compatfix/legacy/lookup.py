"""What the tables say about one import, keyword, attribute or override of a script. Imports nothing heavy.

Each function takes a stack, and gives None if that stack still has the thing or the tables do not know it. A package
that is unpinned counts as its newest release, and one that is not in the stack has lost nothing.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from compatfix.core.versions import Span, Stack, Unpinned
from compatfix.legacy import names, renames, signatures, trl_keywords

_NEWEST = "9999"
NOT_LITERAL = object()


class Vanished(NamedTuple):
    """`since` is the first release of `package` without it. `fix_id` is the fix that restores or explains it."""

    name: str
    package: str
    since: str
    restored: bool
    instead: str
    fix_id: str
    origin: names.Name | renames.Removed | None = None  # the table's row
    alias: str = ""  # the name that an import statement takes


def version_of(stack: Stack, package: str) -> str | None:
    """The newest that the stack allows."""
    version = stack.get(package)
    if isinstance(version, Unpinned):
        return version.candidates[-1] if version.candidates else _NEWEST
    return version


def _is_lost(row: Vanished, stack: Stack) -> bool:
    return bool(Span(row.since).covers(version_of(stack, row.package)))


def _of_name(row: names.Name) -> Vanished:
    path, restored = row.old.replace(":", "."), row.fate != names.GONE
    return Vanished(path, row.package, row.since, restored, row.instead, f"old-{row.package}-names", row)


def _of_keyword(owner: str, row: renames.Removed, fix_id: str, value: object = NOT_LITERAL) -> Vanished:
    restored = bool(row.new) or row.harmless is renames.ANY or value in (None, row.default, *row.harmless)
    instead = f"{row.new}, with {row.key}" if row.key else row.new or row.advice or "leave it out"
    if row.new.startswith("args."):
        config = owner.replace("Trainer", "Config")
        instead = f"{config}({row.old}=...)"
        for later in (one for one in trl_keywords.CONFIGS.get(config, ()) if one.old == row.old):
            moved = _of_keyword(config, later, fix_id, value)
            instead = f"{config}({later.new}=...)" if later.new else moved.instead
            restored = moved.restored or row.old.endswith("init_kwargs")
    return Vanished(f"{owner}({row.old}=)", row.package, row.since, restored, instead, fix_id, row)


def _keyword_tables() -> Iterator[tuple[str, tuple[renames.Removed, ...], str]]:
    yield "TrainingArguments", renames.ARGUMENTS, "old-training-arguments"
    yield "Trainer", renames.TRAINER, "old-trainer-arguments"
    yield "train", renames.TRAIN, "old-trainer-arguments"
    yield "from_pretrained", renames.LOAD_MODEL, "old-loading-arguments"
    yield "push_to_hub", renames.PUSH, "old-loading-arguments"
    yield "add_special_tokens", renames.ADD_TOKENS, "old-loading-arguments"
    yield "Accelerator", renames.ACCELERATOR, "old-accelerate-names"
    for config, rows in trl_keywords.CONFIGS.items():
        yield config, rows, "old-trl-arguments" if config == "ModelConfig" else "old-training-arguments"
    for trainer, rows in trl_keywords.TRAINERS.items():
        yield trainer, rows, "old-trl-arguments"


def _parents(owner: str) -> list[str]:
    is_config = owner == "Seq2SeqTrainingArguments" or (owner in trl_keywords.CONFIGS and owner != "ModelConfig")
    if is_config or owner == "RewardConfig":
        return [owner, "TrainingArguments"]
    return [owner, "Trainer"] if owner == "Seq2SeqTrainer" else [owner]


def imported(path: str, stack: Stack) -> Vanished | None:
    """For a dotted path: `transformers.AdamW`, `trl.commands.cli_utils`, `accelerate.DistributedType.TPU`."""
    parts = path.split(".")
    version = version_of(stack, parts[0])
    for end in range(len(parts), 1, -1):  # a name's own row comes before its module's
        module, name = ".".join(parts[: end - 1]), parts[end - 1]
        row = names.in_force(f"{module}:{name}", version) or names.in_force(f"{module}.{name}", version)
        if row and end < len(parts) and ":" not in row.old and not row.target:
            return _of_name(row)._replace(name=path, restored=False)  # a restored module has only its own rows
        if row:
            return _of_name(row)
    return attribute(parts[-2], parts[-1], stack) if len(parts) > 2 else None


def keyword(callee: str, name: str, stack: Stack, value: object = NOT_LITERAL) -> Vanished | None:
    """For a keyword of an upstream class or method, by its bare name: `SFTTrainer`, `from_pretrained`.

    Some are harmless only at some values, so give the `value` where it is a literal.
    """
    owners = _parents(callee)
    for owner, rows, fix_id in _keyword_tables():
        for row in (row for row in rows if row.old == name and owner in owners):
            if _is_lost(found := _of_keyword(callee, row, fix_id, value), stack):
                return found
    return None


def _bases(owner: str) -> tuple[str, ...]:
    """The classes under which the tables list the members of a model, a cache or a tokenizer."""
    if re.search("Model$|For[A-Z]|GenerationMixin", owner):
        return "PreTrainedModel", "GenerationMixin"
    return ("Cache",) if owner.endswith("Cache") else ("PreTrainedTokenizerBase",) if "Tokenizer" in owner else ()


@cache
def _members_named() -> dict[str, list[names.Name]]:
    rows: dict[str, list[names.Name]] = {}
    for row in names.NAMES:
        rows.setdefault(row.old.rpartition(".")[2], []).append(row)
    return rows


def attribute(owner: str, name: str, stack: Stack) -> Vanished | None:
    """For an attribute of an upstream class, by its bare name: `TrainingArguments`, `PreTrainedTokenizerBase`."""
    members = tuple(f":{one}.{name}" for one in (owner, *_bases(owner)))
    for row in _members_named().get(name, ()):
        if row.old.endswith(members) and _is_lost(found := _of_name(row), stack):
            return found
    has_attribute = owner.endswith(("Arguments", "Config")) or (owner.endswith("Trainer") and name == "tokenizer")
    was_keyword = keyword("Trainer" if owner.endswith("Trainer") else owner, name, stack) if has_attribute else None
    return was_keyword._replace(name=f"{owner}.{name}", restored=True) if was_keyword else None


def _overrides() -> Iterator[tuple[str, str, Vanished]]:
    for rows, fix_id in ((signatures.LOSS, "old-loss-overrides"), (signatures.OTHERS, "old-method-overrides")):
        for method, parameter, since in rows:
            instead = f"add the parameter {parameter}=None"
            yield method, parameter, Vanished(f"Trainer.{method}", "transformers", since, True, instead, fix_id)
    for trainer, methods in trl_keywords.OVERRIDES.items():
        for method, since in methods.items():
            instead = "override compute_loss or _prepare_dataset: TRL no longer calls it"
            yield method, "", Vanished(f"{trainer}.{method}", "trl", since, False, instead, "old-trl-arguments")


def override(base: str, method: str, parameters: Iterable[str], stack: Stack) -> Vanished | None:
    """For a method of a subclass of the trainer `base`. Write its `*args` and `**kwargs` as "*" and "**"."""
    takes = set(parameters)
    for name, gained, found in _overrides():
        if name == method and _is_lost(found, stack):
            # Trainer passes `compute_loss` the count by keyword, and the rest by position.
            fits = gained in takes or ("**" if method == "compute_loss" else "*") in takes
            if (not fits) if gained else found.name == f"{base}.{method}":
                return found
    return None


def everything() -> list[Vanished]:
    """Every row of every table."""
    keywords = [_of_keyword(owner, row, fix_id) for owner, rows, fix_id in _keyword_tables() for row in rows]
    return [*map(_of_name, names.NAMES), *keywords, *(found for _, _, found in _overrides())]
