"""Looks at the first optimizer steps of a loop, holds them to the invariants, and takes itself off."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import import_module
from typing import Any

from compatfix.core import guard, messages
from compatfix.core.invariants import INVARIANTS
from compatfix.core.protocols import Tensor
from compatfix.core.state import process
from compatfix.errors import BrokenInvariantError
from compatfix.training.runs.batches import IGNORED, field
from compatfix.training.runs.board import Board
from compatfix.training.runs.loop import Listener, Loop
from compatfix.training.watch import WATCH, missing_gradient, rank_drift, rows, sample, shards
from compatfix.training.watch.sample import StepSample
from compatfix.training.watch.seen import NotRun, Seen
from compatfix.verdict import FAILED, NOT_RUN, PASSED, Check

_STEPS = 3  # that were really taken, at a rate above zero
_PATIENCE = 30  # steps in all, since fp16 skips its first ones
_BATCHES, _TOKENS = 64, 2**17  # that are kept
_LONGEST = 4096  # micro-batches, for a loop whose steps are not seen


def checks(seen: Seen) -> list[Check]:
    """The outcome of each invariant."""
    seen.text = rows.text_of(seen.loop, seen.fused_head)
    return [_check(name, seen) for name in INVARIANTS]


def _check(name: str, seen: Seen) -> Check:
    if name in process.silenced:
        return Check(name, NOT_RUN, "it is excluded")
    try:
        breach = import_module(f"compatfix.training.watch.{name.replace('-', '_')}").breach(seen)
    except NotRun as reason:
        return Check(name, NOT_RUN, str(reason))
    return Check(name, FAILED, breach.warning(name)) if breach else Check(name, PASSED)


class Sampler(Listener):
    """Fills `seen`, and one StepSample an optimizer step. An error of its own is kept, never raised."""

    def __init__(self, loop: Loop, optimizer: Callable[[], Any]) -> None:
        self.loop, self._optimizer = loop, optimizer
        self.seen, self.step = Seen(loop), StepSample()
        self.error: Exception | None = None
        self._traces, self._tokens = True, 0
        self._weights: dict[str, Tensor] = {}  # at the latest step
        self._held: list[Tensor] = []  # those of them that the optimizer holds

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.error = error

    def micro_batch(self, batch: Any) -> AbstractContextManager[Any]:
        stack = ExitStack()
        with self._guarded():
            labels = field(batch, "labels")
            if labels is not None and not self.step.labelled:
                self.step.labelled = bool(labels.ne(IGNORED).any())
            if len(self.seen.batches) < _BATCHES:
                self.seen.batches.append(rows.digest(batch))
            if self._traces and shards.can_be_traced(self.loop):
                stack.enter_context(missing_gradient.tracing(self.loop.model, batch, self.step.calls))
            stack.enter_context(shards.noting_gradients(self.loop, self.step.with_gradient))
            self._traces = False
        return stack

    def forward(self, inputs: Mapping[str, Any]) -> None:
        with self._guarded():
            new = rows.of(inputs, _TOKENS - self._tokens)
            self.seen.rows += new
            self.seen.fused_head |= inputs.get("fused_lm_head") is True
            self._tokens += sum(len(row.ids) for row in new)

    def before_backward(self) -> None:
        with self._guarded():
            if not self.step.passes:
                self.step.carried = sample.has_gradient(self._held)
            self.step.passes += 1

    def gradients(self) -> None:
        with self._guarded():
            self.step.ends_data = self.loop.accelerator.gradient_state.end_of_dataloader
            self._weights = shards.weights(self.loop)
            sample.before_step(self.step, self._weights, self._optimizer(), self.loop.engine != "DeepSpeed")
            unheld = set(self.step.unheld)
            self._held = [weight for name, weight in self._weights.items() if name not in unheld]

    def note(self, step: StepSample) -> dict[str, Any]:
        """What the other ranks are told."""
        not_shared = set(getattr(self.loop.model, "_ddp_params_and_buffers_to_ignore", ()))
        weights = rank_drift.fingerprint(step, not_shared) if self.loop.engine == "DDP" else {}
        return {"batches": self.seen.batches, "weights": weights}


class Watch(Sampler):
    """The watch of one loop."""

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop, lambda: loop.optimizer)
        self._board, self._updates, self._micro_batches = Board(type(loop.model).__name__), 0, 0
        self.stop = loop.listen(self)

    def micro_batch(self, batch: Any) -> AbstractContextManager[Any]:
        self._micro_batches += 1
        if self._micro_batches > _LONGEST:
            self.stop()
        return super().micro_batch(batch)

    def update(self, skipped: bool, last: bool) -> None:
        step, self.step, self._updates = self.step, StepSample(), self._updates + 1
        with self._guarded():
            sample.after_step(step, self._weights)
            finite = all(one.gradient.isfinite().all() for one in step.values.values())
            counts = not skipped and (step.rate > 0 or not step.peak_rate) and (finite or step.labelled is False)
            self.seen.steps += [step] * counts
            self._traces = not self.seen.steps  # which experts run differs by step, so the calls are of one that counts
            if self._updates <= _STEPS:
                self._board.post(self._updates, self.note(step))
                self.seen.ranks = self._board.read(self._updates) if last or self._updates == _STEPS else []
        if self.error or last or len(self.seen.steps) >= _STEPS or self._updates >= _PATIENCE:
            self.stop()
            self._judge()

    def _judge(self) -> None:
        found: list[Check] = []
        with self._guarded():
            found = [] if self.error else checks(self.seen)
        warnings = [one.detail for one in found if one.status == FAILED]
        if skipped := [f"{one.name} ({one.detail})" for one in found if one.status == NOT_RUN]:
            messages.say_once(f"checks that were not run: {'; '.join(skipped)}.", logging.INFO)
        self.seen, self._weights, self._held = Seen(self.loop), {}, []
        if self.error:
            guard.turn_off([WATCH], self.error)
        for warning in warnings:
            messages.helped(WATCH)
            messages.alarm(warning)
        if warnings and WATCH in process.strict:
            raise BrokenInvariantError("\n".join(warnings))
