"""Looks at the first optimizer steps of a loop, and then takes itself off."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from compatfix import runs
from compatfix.runs.batches import IGNORED, field
from compatfix.runs.loop import Listener, Loop
from compatfix.runtime import messages
from compatfix.runtime.protocols import Tensor
from compatfix.watch import WATCH, missing_gradient, no_labels, rank_drift, sample, stale_optimizer, unchanged_weights
from compatfix.watch.sample import StepSample

_INVARIANTS = (no_labels, missing_gradient, stale_optimizer, unchanged_weights)
_STEPS = 3  # that were really taken, at a rate above zero
_PATIENCE = 30  # steps in all, since fp16 skips its first ones


class Sampler(Listener):
    """Makes one StepSample an optimizer step. An error of its own is kept, never raised."""

    def __init__(self, loop: Loop, optimizer: Callable[[], Any]) -> None:
        self.loop, self._optimizer = loop, optimizer
        self.step = StepSample()
        self.error: Exception | None = None
        self._traces = True

    def weights(self) -> dict[str, Tensor]:
        """Under every name, since a tied tensor's modules each know it by their own."""
        return dict(self.loop.model.named_parameters(remove_duplicate=False))

    def micro_batch(self, batch: Any) -> AbstractContextManager[Any]:
        try:
            labels = field(batch, "labels")
            if labels is not None and not self.step.labelled:
                self.step.labelled = bool(labels.ne(IGNORED).any())
            traces, self._traces = self._traces, False
            if traces and not self.loop.compiled:  # a hook would make torch.compile trace again
                return missing_gradient.tracing(self.loop.model, self.step.calls)
        except Exception as error:
            self.error = error
        return nullcontext()

    def gradients(self) -> None:
        try:
            sample.before_step(self.step, self.weights(), self._optimizer())
        except Exception as error:
            self.error = error

    def fingerprint(self, step: StepSample) -> rank_drift.Fingerprint:
        """See `rank_drift`."""
        return rank_drift.fingerprint(step, set(getattr(self.loop.model, "_ddp_params_and_buffers_to_ignore", ())))


def breaches(steps: list[StepSample], ranks: list[rank_drift.Fingerprint]) -> list[str]:
    """The warning of each invariant that these steps break."""
    found = [*(invariant.breach(steps) for invariant in _INVARIANTS if steps), rank_drift.breach(ranks)]
    return [warning for warning in found if warning]


class Watch(Sampler):
    """The watch of one loop."""

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop, lambda: loop.optimizer)
        self._steps: list[StepSample] = []
        self._seen = 0
        self.stop = loop.listen(self)

    def update(self, skipped: bool, last: bool) -> None:
        fingerprint = self._finish_step(skipped)
        self._seen += 1
        done = len(self._steps) >= _STEPS or self._seen >= _PATIENCE or last
        answers = runs.from_all_ranks(self.loop, (done, self.error and runs.describe(self.error), fingerprint))
        reason = next((reason for _, reason, _ in answers if reason), None)
        if reason or any(done for done, _, _ in answers):
            self.stop()
            self._judge([one for _, _, one in answers], reason)

    def _finish_step(self, skipped: bool) -> rank_drift.Fingerprint:
        step, self.step = self.step, StepSample()
        try:
            sample.after_step(step, self.weights())
            finite = all(one.gradient.isfinite().all() for one in step.values.values())
            if not skipped and (step.rate > 0 or not step.peak_rate) and (finite or step.labelled is False):
                self._steps.append(step)
            self._traces = not self._steps  # which experts run differs by step, so the calls are of one that counts
            return self.fingerprint(step)
        except Exception as error:
            self.error = error
            return {}

    def _judge(self, ranks: list[rank_drift.Fingerprint], reason: str | None) -> None:
        steps, self._steps = self._steps, []
        try:
            for warning in () if reason else breaches(steps, ranks):
                messages.alarm(warning)
        except Exception as error:
            reason, self.error = runs.describe(error), error
        if reason:
            runs.give_up([WATCH], reason, self.error)
