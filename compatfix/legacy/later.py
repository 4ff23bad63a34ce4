"""The tables of renamed arguments read the other way: today's spelling, given to a release from before it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from compatfix.core import functions, messages
from compatfix.core.calls import RAISES
from compatfix.core.patching import Wrapper
from compatfix.core.versions import Span, loaded_in
from compatfix.errors import OldArgumentError
from compatfix.legacy import renames, trl_keywords

FIX_ID = "new-arguments"


class Added(NamedTuple):
    """An argument that `package` has from `since`. `back` gives the value of `old` that means the same."""

    new: str
    since: str
    old: str
    back: Callable[[Any], Any] = lambda value: value
    package: str = "transformers"


def _grouping(strategy: str) -> Any:
    if strategy not in ("random", "group_by_length"):
        raise OldArgumentError(f'train_sampling_strategy={strategy!r} needs "transformers>=5.2"')
    return strategy == "group_by_length"


def _inputs_included(included: list[str]) -> Any:
    if set(included) - {"inputs"}:
        raise OldArgumentError(f'include_for_metrics={included!r} needs "transformers>=4.46"')
    return bool(included)


def _torch_dtype(dtype: Any) -> Any:
    """Before 4.43 the only string that it took was "auto"."""
    import torch

    return getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype


def _reversed(table: tuple[renames.Removed, ...], **added: str) -> Iterator[Added]:
    """The rows whose successors came in these releases."""
    backwards: dict[str, Callable[[Any], Any]] = {
        "train_sampling_strategy": _grouping,
        "include_for_metrics": _inputs_included,
    }
    for row in (row for row in table if row.new in added):
        yield Added(row.new, added[row.new], row.old, backwards.get(row.new, row.convert), row.package)


# Upstream still takes both names of some, which therefore have no row among the removed ones.
ARGUMENTS = (
    *_reversed(
        renames.ARGUMENTS, eval_strategy="4.41.0", include_for_metrics="4.46.0", train_sampling_strategy="5.2.0"
    ),
    Added("activation_checkpointing", "5.23.0", "gradient_checkpointing"),
    Added("activation_checkpointing_kwargs", "5.23.0", "gradient_checkpointing_kwargs"),
)
FRACTION = Added("warmup_steps", "5.0.0", "warmup_ratio")  # only for a value between 0 and 1
TRAINER = tuple(_reversed(renames.TRAINER, processing_class="4.46.0"))
LOAD = (Added("dtype", "4.56.0", "torch_dtype", _torch_dtype),)
_TRL_TRAINER = tuple(_reversed(trl_keywords.TRAINERS["SFTTrainer"], processing_class="0.12.0"))
_BY_CLASS = {
    "TrainingArguments": (*ARGUMENTS, FRACTION),
    "Trainer": TRAINER,
    "SFTConfig": tuple(_reversed(trl_keywords.CONFIGS["SFTConfig"], max_length="0.16.0")),
    "ModelConfig": tuple(_reversed(trl_keywords.CONFIGS["ModelConfig"], dtype="0.23.0")),
    **{f"{method}Trainer": _TRL_TRAINER for method in ("SFT", "DPO", "Reward", "ORPO", "CPO", "KTO")},
}


def missing(table: tuple[Added, ...]) -> dict[str, Added]:
    """The rows that the imported release does not have yet, by new name."""
    return {row.new: row for row in table if loaded_in(row.package, Span(fixed=row.since))}


def rows_of(cls: type) -> dict[str, Added]:
    """Those of a class of arguments or a trainer."""
    parents = (parent for parent in cls.__mro__ if parent.__module__.startswith(("transformers.", "trl.")))
    return missing(tuple(row for parent in parents for row in _BY_CLASS.get(parent.__name__, ())))


def concerns(row: Added, value: Any) -> bool:
    """Whether this value needs a translation."""
    return row is not FRACTION or (isinstance(value, float) and 0 < value < 1)


def translated(rows: Mapping[str, Added], keywords: Mapping[str, Any], caller: str) -> dict[str, Any]:
    """The keywords as the imported release spells them."""
    result = dict(keywords)
    for name, row in rows.items():
        if name in keywords and concerns(row, keywords[name]) and (value := result.pop(name)) is not None:
            value, given = row.back(value), keywords.get(row.old)
            if given and given is not value and given != value:
                raise OldArgumentError(f"{caller}: {name} and {row.old} have different values. Pass only one.")
            result[row.old] = value
            messages.acted(FIX_ID)
            what = f"a fraction as {name}" if row is FRACTION else name
            messages.say_once(f"{caller}: {what} needs {row.package} {row.since}, so compatfix passes {row.old}.")
    return result


def renaming(cls: type, init: Any) -> Wrapper:
    """A wrapper for one class's `__init__`. The new names stay on the object, for the caller to read."""

    def wrapper(stock: Any, instance: Any, /, *args: Any, **kwargs: Any) -> None:
        own = {
            name: row
            for name, row in rows_of(cls).items()
            if name in kwargs
            and (row is FRACTION or not functions.takes(init, name))
            and functions.takes(init, row.old)
        }
        if own:
            messages.helped("new-arguments", RAISES)
        stock(instance, *args, **translated(own, kwargs, f"{type(instance).__name__}()"))
        for name in own.keys() - {FRACTION.new}:
            vars(instance).setdefault(name, kwargs[name])

    return wrapper
