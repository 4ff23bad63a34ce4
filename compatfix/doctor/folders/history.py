"""What the log in `trainer_state.json` gives away."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

from compatfix.doctor.folders.folder import step_of
from compatfix.source.documents import items, table

_ROUNDING = 6e-5  # Trainer logs a loss with four decimals
_ENDLESS = 2**62  # it plans about this many epochs for data without a length


def number(value: object) -> float | None:
    """A finite number from a stranger's file."""
    return value if isinstance(value, (int, float)) and not isinstance(value, bool) and abs(value) < 1e30 else None


class History:
    """One state. Each answer is None where the state does not tell."""

    def __init__(self, state: dict[str, Any]) -> None:
        self.state, self.step, self.epoch = state, step_of(state), number(state.get("epoch"))
        self.log = [one for one in map(table, items(state.get("log_history"))) if number(one.get("step")) is not None]

    def logged(self, key: str) -> dict[int, float]:
        """One value of the log, by step."""
        return {int(entry["step"]): value for entry in self.log if (value := number(entry.get(key))) is not None}

    @cached_property
    def finished(self) -> bool | None:
        """Whether training came to its end, which can be an early stop."""
        control = table(self.state, "stateful_callbacks", "TrainerControl", "args")
        planned = number(self.state.get("max_steps"))
        if self.logged("train_runtime") or control.get("should_training_stop"):
            return True
        return self.step >= planned if planned else None

    @cached_property
    def evaluations(self) -> list[dict[str, Any]]:
        """The entries that an evaluation wrote."""
        return [entry for entry in self.log if any(key.startswith("eval_") for key in entry)]

    @property
    def streamed(self) -> bool | None:
        """Whether the data had no length."""
        planned = number(self.state.get("num_train_epochs"))
        return None if planned is None else planned > _ENDLESS

    @cached_property
    def dead_from(self) -> int | None:
        """The first step whose loss or gradient was not finite."""
        values = ((entry["step"], entry.get(key)) for entry in self.log for key in ("loss", "grad_norm"))
        bad = [int(step) for step, value in values if isinstance(value, float) and not math.isfinite(value)]
        return bad[0] if self.log and bad and bad[-1] >= max(self.logged("loss"), default=0) else None

    def batches(self, accumulation: int) -> int | None:
        """The micro-batches of an epoch. Within the first one, `epoch` is the share of them that was seen."""
        shares = {**self.logged("epoch"), self.step: self.epoch or 0}
        found = [step * accumulation / share for step, share in shares.items() if 1e-12 < share < 1]
        agree = found and all(abs(one - round(found[0])) < 1e-6 * one for one in found)
        return round(found[0]) if agree else None

    @cached_property
    def resumed_at(self) -> int | None:
        """The step of the last resume, or 0 if there was none.

        The closing `train_loss` is summed only since then. Up to 5.18 it is divided by all steps, later by those.
        """
        losses, summaries = self.logged("loss"), self.logged("train_loss")
        if not self.step or self.step not in losses or self.step not in summaries:
            return None
        steps, total, fitting = sorted(losses, reverse=True), 0.0, set()
        for step, start in zip(steps, [*steps[1:], 0]):
            total += losses[step] * (step - start)
            for divisor in (self.step, self.step - start):
                if divisor > 0 and abs(total / divisor - summaries[self.step]) < _ROUNDING:
                    fitting.add(start)
        return fitting.pop() if len(fitting) == 1 else None
