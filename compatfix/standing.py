"""Which fixes are in force. Activation writes it, and patches that several fixes share read it."""

from __future__ import annotations

from .patching import Patcher

# Each applied fix, with the patchers of its hooks.
applied: dict[str, list[Patcher]] = {}

# Why an applied fix left the latest training run alone.
aside: dict[str, str] = {}


def displaced(fix_id: str) -> list[str]:
    """The attributes of this fix that other code has replaced."""
    return [name for patcher in applied.get(fix_id, ()) for name in patcher.displaced()]
