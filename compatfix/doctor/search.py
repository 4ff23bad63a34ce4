"""Finds the records and vanished names that a pasted error, or the name of an argument, is about."""

from __future__ import annotations

import re

from compatfix.core import catalogue
from compatfix.core.fix import SEVERITIES, Fix
from compatfix.core.releases import NEWEST_TESTED
from compatfix.legacy import lookup, meanings, signatures
from compatfix.legacy.lookup import Vanished

MAX_TEXT = 20_000  # characters, from the end: a traceback ends with its error

_NAME = re.compile(r"-{0,2}([\w.-]{1,200})(?:\(\))?(?:=\S*)?")
_KEYWORD = re.compile(r"(\w+)(?:\.__init__)?\(\) got an unexpected keyword argument (\w+)")
_IMPORT = re.compile(r"cannot import name (\w+) from ([\w.]+)")
_MEMBER = re.compile(r"(?:module ([\w.]+)|(\w+)(?: object)?) has no attribute (\w+)")
_MODULE = re.compile(r"No module named ([\w.]+)")
_POSITIONAL = re.compile(r"\b(\w+)\(\) takes (?:from \d+ to )?\d+ positional")
_FLAGS = re.compile(r"(?:not used by the HfArgumentParser|unrecognized arguments): (.{0,2000})")
# A call that means something else fails only where its result is used: a pattern of that error, the release, the cause.
_MEANINGS = (
    (
        r"unsupported ScalarType BFloat16|same dtype, but got (Float and BFloat16|BFloat16 and Float)",
        meanings.CHECKPOINTS_DTYPE["from_pretrained"],
        'a model takes its checkpoint\'s dtype. Pass dtype="float32"',
    ),
    (
        r"BaseModelOutputWithPooling( object has no attribute|$| and )|(must be|expected) "
        r"Tensor.{0,80}OutputWithPooling",
        meanings.FEATURES_ARE_AN_OUTPUT,
        "get_image_features and get_text_features return an output object. Take its .pooler_output",
    ),
    (
        r"BatchEncoding( object has no attribute| and )|KeyError: shape|not BatchEncoding",
        meanings.CHAT_GIVES_A_DICT,
        "apply_chat_template returns a dict. Pass return_dict=False",
    ),
)


def changed_meanings(text: str) -> list[str]:
    """A sentence for each changed default or result that could lead to this error."""
    text = _bare(text[-MAX_TEXT:])
    return [f"From transformers {since}, {cause}." for pattern, since, cause in _MEANINGS if re.search(pattern, text)]


def _bare(text: str) -> str:
    """Terminals wrap and colour a message, and editors change its quotes."""
    return " ".join(re.sub(r"\x1b\[[\d;]*m|[\"'`‘’“”]", "", text).split())


def _rows_named(name: str) -> list[Vanished]:
    name = name.lower()
    return [row for row in lookup.everything() if f".{row.name.lower()}".endswith((f".{name}", f"({name}=)"))]


def _narrowed(rows: list[Vanished], *owners: str) -> list[Vanished]:
    """Those of the class or module that the message names, if there are any."""
    return [row for row in rows if row.name.startswith(tuple(owners))] or rows


def by_name(text: str) -> tuple[list[Vanished], list[Fix]]:
    """For `AdamW`, `--evaluation_strategy` or `group_by_length=True`: its fate, and the bugs that need it."""
    from compatfix.doctor.circumstances import CIRCUMSTANCES

    found = _NAME.fullmatch(_bare(text))
    if not found:
        return [], []
    name = found[1].replace("-", "_")
    # A plain word is in too many sentences, unless it is all that a circumstance is about.
    word = re.compile(rf"(?<![\w-]){re.escape(name)}\b" if "_" in name else rf"^{re.escape(name)} is on", re.IGNORECASE)

    def texts(fix: Fix) -> list[str]:
        conditions = (CIRCUMSTANCES[one].words for way in fix.bites_if for one in way)
        return [fix.summary, fix.symptom, fix.only_if, *conditions]

    rows = _rows_named(name)
    fixes = [fix for fix in catalogue.records().values() if any(map(word.search, texts(fix)))]
    return rows, _worst_first([fix for fix in fixes if fix.id not in {row.fix_id for row in rows}])


def by_error(text: str) -> tuple[list[Vanished], list[Fix]]:
    """For an error message, with or without its traceback."""
    text = _bare(text[-MAX_TEXT:])
    rows: list[Vanished] = []
    for owner, name in _KEYWORD.findall(text):
        gained = any(
            (method, parameter) == (owner, name) for method, parameter, _ in signatures.LOSS + signatures.OTHERS
        )
        rows += _rows_named(owner) if gained else _narrowed(_keywords(name), f"{owner}(")
    for name, module in _IMPORT.findall(text):
        ours = [row for row in _rows_named(name) if row.package == module.partition(".")[0]]
        of_family = lookup.imported(f"{module}.{name}", NEWEST_TESTED)
        ours = ours or ([of_family._replace(name=f"{module}.{name}")] if of_family else [])
        rows += _narrowed(ours, f"{module}.{name}")
    for module, owner, name in _MEMBER.findall(text):
        if module:
            rows += _rows_named(f"{module}.{name}")
        elif re.search("Tokenizer|Trainer|Arguments|Config|Accelerator|DistributedType|Cache|Model|For[A-Z]", owner):
            rows += _rows_named(f"{owner}.{name}") or _narrowed(_rows_named(name), f"{owner}(")
    rows += [row for module in _MODULE.findall(text) for row in lookup.everything() if row.name == module]
    rows += [row for method in _POSITIONAL.findall(text) for row in _rows_named(f"Trainer.{method}")]
    rows += [row for flags in _FLAGS.findall(text) for flag in re.findall(r"\w+_\w+", flags) for row in _keywords(flag)]
    fixes = [fix for fix in catalogue.records().values() if any(error.lower() in text.lower() for error in fix.errors)]
    return list(dict.fromkeys(rows)), _worst_first(fixes)


def _keywords(name: str) -> list[Vanished]:
    return [row for row in _rows_named(name) if row.name.endswith("=)")]


def _worst_first(fixes: list[Fix]) -> list[Fix]:
    return sorted(fixes, key=lambda fix: list(SEVERITIES).index(fix.severity))
