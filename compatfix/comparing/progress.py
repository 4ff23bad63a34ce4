"""How far the training of a recorded process has come, which decides what is traced and when the process ends."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any


class Progress:
    """Only a process's first loop is traced."""

    def __init__(self) -> None:
        self.steps = 0  # of any optimizer
        self.has_optimizer = False
        self.has_tracer = False  # Trainer or an Accelerator runs the loop, and tells of its steps
        self.is_done = False
        self.on_forward: Callable[[Any, tuple[Any, ...], Mapping[str, Any]], None] | None = None

    def takes(self, model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
        """Whether a forward pass belongs to a training step, where the trace stands for it."""
        if not (self.has_optimizer and sys.modules["torch"].is_grad_enabled()):
            return False
        if self.on_forward and not self.has_tracer and not self.is_done:
            self.on_forward(model, args, kwargs)
        return bool(model.training)

    def finish(self) -> None:
        """End the process at once: SystemExit would run the script's `finally`, which often saves over a real model.

        Under pytest it goes on, as the later tests have yet to be compared.
        """
        self.is_done = True
        if "PYTEST_CURRENT_TEST" in os.environ and "_pytest" in sys.modules:
            return
        import multiprocessing

        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        for child in multiprocessing.active_children():
            child.terminate()
        os._exit(0)


progress = Progress()
