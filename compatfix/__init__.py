"""Finds and fixes the training bugs of the installed transformers, accelerate and TRL releases."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from compatfix.errors import (
    BrokenInvariantError,
    CompatfixError,
    HalfPrecisionError,
    IgnoredSettingError,
    NewerFormatError,
    NotRestoredError,
    NoVocabularyError,
    OldArgumentError,
    PatchError,
    UnknownFixError,
)
from compatfix.report import FixStatus, Report
from compatfix.verdict import Verdict

__version__ = "1.5.0"
__all__ = [
    "BrokenInvariantError",
    "CompatfixError",
    "FixStatus",
    "HalfPrecisionError",
    "IgnoredSettingError",
    "NewerFormatError",
    "NoVocabularyError",
    "NotRestoredError",
    "OldArgumentError",
    "PatchError",
    "Report",
    "UnknownFixError",
    "Verdict",
    "apply",
    "check",
    "revert",
    "status",
]


def apply(
    only: Iterable[str] | None = None, exclude: Iterable[str] | None = None, strict: bool | None = None
) -> Report:
    """Patch the bugs that this stack has: now, or when the module that holds one is imported.

    Calls add up. `only` adds those fixes and the ones they require; without it every fix is added. `exclude` and
    COMPATFIX_EXCLUDE take fixes out, with those that require them, or silence an invariant of the watch. A patch that
    cannot be installed is rolled back and warned of; under `strict` it raises PatchError, here or from the import that
    triggers it. Under `strict` a broken invariant raises too.

    What is not given comes from `[tool.compatfix]` in the nearest pyproject.toml. Child processes get the same fixes.
    """
    from compatfix.core import activation, settings

    activation.apply(settings.choose(only, exclude, strict))
    activation.announce(report := activation.status())
    return report


def revert() -> None:
    """Restore unpatched behaviour, and cancel the fixes that are still pending."""
    from compatfix.core import activation

    activation.revert()


def status() -> Report:
    """The state of every fix in this process."""
    from compatfix.core import activation

    if waiting := sys.modules.get("_compatfix_inherit"):
        waiting.wake()
    return activation.status()


def check(trainer: Any) -> Verdict:
    """Take a few of the trainer's rows as accumulated micro-batches and as one batch, and compare the two steps.

    Works with or without `apply()`. Weights, buffers, optimizer, random state, callbacks, logs and files are left
    as they were. On several ranks, call it on all of them.
    """
    from compatfix.training import check as checking

    return checking.check(trainer)
