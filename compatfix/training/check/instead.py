"""`compatfix run --check`: where the script calls `train()`, check its trainer and stop."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from compatfix.core import declarations, messages
from compatfix.core.protocols import Trainer
from compatfix.core.state import process
from compatfix.training.check import examine, showing


def train(stock: Callable[..., Any], trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps `Trainer.train`, through which the check's own trial steps come too."""
    if process.facts.trial:
        return stock(trainer, *args, **kwargs)
    if proof := os.environ.get(declarations.CHECKED):
        Path(proof).touch()
    verdict, seen = examine(trainer)
    if messages.on_main_rank():
        showing.one_row(seen)
        showing.checks(verdict.checks)
        print(verdict, flush=True)
    raise SystemExit(0 if verdict.ok else 1)
