"""Frameworks on top of Trainer whose own scaling is left alone, and what stays wrong under each."""

from __future__ import annotations

from compatfix.scaling.plan import Setting


def what_stays_wrong(setting: Setting) -> str | None:
    """The message for the trainer's framework, if it is one of these."""
    return None
