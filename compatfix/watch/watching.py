"""Looks at the first optimizer steps of a run, and then takes itself off."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

import torch

from compatfix import runs
from compatfix.runs import engines
from compatfix.runtime import messages, models
from compatfix.runtime.patching import intercept
from compatfix.runtime.protocols import Module, Tensor, Trainer
from compatfix.scaling.window import IGNORED, field
from compatfix.watch import WATCH, missing_gradient, no_labels, rank_drift, sample, stale_optimizer, unchanged_weights
from compatfix.watch.sample import StepSample

_INVARIANTS = (no_labels, missing_gradient, stale_optimizer, unchanged_weights)
_STEPS = 3  # that were really taken, at a rate above zero
_PATIENCE = 30  # steps in all, since fp16 skips its first ones


class Sampler:
    """Makes one StepSample an optimizer step. An error of its own is kept, never raised."""

    def __init__(self, trainer: Trainer, optimizer: Callable[[], Any]) -> None:
        self._trainer, self._optimizer = trainer, optimizer
        self.step = StepSample()
        self.error: Exception | None = None
        self._traced = False

    def weights(self) -> dict[str, Tensor]:
        """Under every name, since a tied tensor's modules each know it by their own."""
        return dict(models.without_torch_wrappers(self._trainer.model).named_parameters(remove_duplicate=False))

    def training_step(
        self, stock: Callable[..., Tensor], model: Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        """Run one micro-batch."""
        tracing: Any = nullcontext()
        try:
            labels = field(inputs, "labels")
            if labels is not None and not self.step.labelled:
                self.step.labelled = bool(labels.ne(IGNORED).any())
            # A hook would make torch.compile trace again.
            if not self._traced and not any(map(models.is_compiled, model.modules())):
                tracing = missing_gradient.tracing(models.without_torch_wrappers(self._trainer.model), self.step.calls)
            self._traced = True
        except Exception as error:
            self.error = error
        with tracing:
            loss = stock(model, inputs, *args, **kwargs)
        try:
            if self._trainer.accelerator.sync_gradients:
                sample.before_step(self.step, self.weights(), self._optimizer())
        except Exception as error:
            self.error = error
        return loss

    def fingerprint(self, step: StepSample) -> rank_drift.Fingerprint:
        """See `rank_drift`."""
        return rank_drift.fingerprint(step, set(getattr(self._trainer.model, "_ddp_params_and_buffers_to_ignore", ())))


def breaches(steps: list[StepSample], ranks: list[rank_drift.Fingerprint]) -> list[str]:
    """The warning of each invariant that these steps break."""
    found = [*(invariant.breach(steps) for invariant in _INVARIANTS if steps), rank_drift.breach(ranks)]
    return [warning for warning in found if warning]


class Watch:
    """The watch of one run."""

    def __init__(self, run: runs.Run) -> None:
        self._trainer = trainer = run.trainer
        self._sampler = Sampler(trainer, lambda: trainer.optimizer)
        self._steps: list[StepSample] = []
        self._calls: list[sample.Call] = []
        self._seen = 0
        self._hooks = run.enter_context(ExitStack())
        self._hooks.enter_context(intercept(trainer, "training_step", self._sampler.training_step))
        self._hooks.enter_context(intercept(trainer.callback_handler, "on_step_end", self._on_step_end))

    def _on_step_end(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        fingerprint = self._finish_step()
        control = stock(*args, **kwargs)
        self._seen += 1
        ends = self._trainer.state.global_step >= self._trainer.state.max_steps or control.should_training_stop
        done = len(self._steps) >= _STEPS or self._seen >= _PATIENCE or bool(ends)
        error = self._sampler.error
        answers = runs.from_all_ranks(self._trainer, (done, error and runs.describe(error), fingerprint))
        reason = next((reason for _, reason, _ in answers if reason), None)
        if reason or any(done for done, _, _ in answers):
            self._hooks.close()
            self._judge([one for _, _, one in answers], reason)
        return control

    def _finish_step(self) -> rank_drift.Fingerprint:
        step, self._sampler.step = self._sampler.step, StepSample()
        step.calls = self._calls = self._calls or step.calls
        try:
            sample.after_step(step, self._sampler.weights())
            skipped = self._trainer.accelerator.optimizer_step_was_skipped
            finite = all(torch.isfinite(one.gradient).all() for one in step.values.values())
            if not skipped and (step.rate > 0 or not step.peak_rate) and (finite or step.labelled is False):
                self._steps.append(step)
            return self._sampler.fingerprint(step)
        except Exception as error:
            self._sampler.error = error
            return {}

    def _judge(self, ranks: list[rank_drift.Fingerprint], reason: str | None) -> None:
        steps, self._steps, self._calls = self._steps, [], []
        try:
            for warning in () if reason else breaches(steps, ranks):
                messages.alarm(warning)
        except Exception as error:
            reason, self._sampler.error = runs.describe(error), error
        if reason:
            runs.give_up([WATCH], reason, self._sampler.error)


def start(run: runs.Run) -> None:
    """Subscribes to a run."""
    engine = engines.of(run.trainer)
    if engine is None or not engine.whole_tensors:
        name = engine.name if engine else engines.unknown(run.trainer)
        runs.stand_aside([WATCH], f"{name} shards or hides the tensors", quietly=True)
    else:
        Watch(run)
