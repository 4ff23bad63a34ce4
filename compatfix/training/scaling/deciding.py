"""The first micro-batch of a run: this rank's facts, a check of the quirks, and one plan for all ranks."""

from __future__ import annotations

from typing import Any

import torch

from compatfix.core import guard
from compatfix.core.protocols import Tensor
from compatfix.errors import PatchError
from compatfix.training import runs
from compatfix.training.runs.batches import field, is_tensor
from compatfix.training.scaling import PARTS, evidence, summary
from compatfix.training.scaling.observer import Sighting, version_of
from compatfix.training.scaling.plan import LEFT, LossFacts, Plan, agree, decide
from compatfix.training.scaling.scaler import Scaler
from compatfix.training.scaling.weights import Pass


class Deciding:
    """Its methods are called in their order here."""

    def __init__(self, scaler: Scaler) -> None:
        self._scaler = scaler
        self.error: Exception | None = None
        self.proposal: Plan | None = None
        self._facts: LossFacts | None = None
        self._zero: Tensor | None = None
        self._released = (1.0, 1.0)  # what the release multiplies the loss by: in the gradient, and in the log
        self._filled: list[int | None] = []  # on each rank, the micro-batches that hold a target
        self._labels_version, self._traced = 0, False

    def begin(self, inputs: object) -> None:
        """Note the micro-batch before any override has seen it."""
        self._labels_version = version_of(field(inputs, "labels"))

    def propose(self, this: Pass, loss: Tensor, seen: list[Sighting], labels: Tensor, pass_came_first: bool) -> None:
        """This rank's facts and plan. `labels` are those that `compute_loss` was given."""
        scaler = self._scaler
        if scaler.window is None or not is_tensor(loss):
            facts = LossFacts(obstacle="the micro-batch is not from one of Trainer's accumulation windows")
        else:
            facts = evidence.gather(scaler, loss, seen, this.count, labels if self._are_drawn(this, labels) else None)
        if scaler.owners.overridden and not pass_came_first and scaler.engine.has_gradient():
            facts = facts._replace(obstacle=summary.OWN_BACKWARD)
        self._facts, self.proposal = facts, decide(facts)
        self._traced = any(call.compiled for one in seen for call in one.calls)

    def _are_drawn(self, this: Pass, prepared: Tensor) -> bool:
        """Whether upstream's step was given the window's own labels, and `prepared` them by only moving them."""
        drawn, owners = self._scaler.window.batch.labels, self._scaler.owners
        if prepared is None or drawn is None or id(drawn) != id(this.labels):
            return False
        masked = owners.users_code and version_of(drawn) != self._labels_version
        return not masked and (prepared is drawn or prepared.device != drawn.device or owners.only_moves_inputs)

    def marked(self, loss: Tensor) -> Tensor:
        """The same loss plus a zero, whose gradient will show what upstream's step multiplies by."""
        if self.proposal is None or self.proposal.kind == LEFT or not loss.requires_grad:
            return loss
        self._zero = loss.new_zeros((), requires_grad=True)
        return loss + self._zero

    def agree(self, this: Pass | None, handed: Tensor, options: dict[str, Any]) -> Plan:
        """The plan of all ranks. `handed` and `options` are what upstream's step gives `backward`."""
        scaler, filled = self._scaler, None
        try:
            if this and self.proposal:
                self._check_quirks(this, handed, options)
                filled = summary.with_targets(scaler.window, self.proposal)
        except Exception as error:
            self.error = self.error or error
        own = self._facts if this else None, filled, self.error and guard.describe(self.error)
        facts, self._filled, failures = map(list, zip(*runs.from_all_ranks(scaler.trainer, own)))
        if failure := next(filter(None, failures), None):
            scaler.failed = True
            guard.turn_off(PARTS, self.error or failure)
            return Plan(LEFT, failure)
        return agree([one for one in facts if one])

    def _check_quirks(self, this: Pass, handed: Tensor, options: dict[str, Any]) -> None:
        quirks = self._scaler.quirks
        gradient, logged = quirks.scales(quirks.setting(self._scaler.trainer, this.count))
        self._released = gradient / self._scaler.engine.divisor(options), logged
        if self._zero is not None:
            slope = float(torch.autograd.grad(handed, self._zero, retain_graph=True)[0])
            if abs(slope / gradient - 1) > 0.01:  # bf16 rounds by less
                raise PatchError(f"training_step multiplies the loss by {slope:.3g}, where {gradient:.3g} is expected")

    def keeps_observing(self, plan: Plan) -> bool:
        """Whether later losses are observed too. Code that was compiled with the observer would be compiled again."""
        may_change = plan.library and plan.kind != LEFT and self._scaler.owners.users_code
        return self._traced or bool(plan.added_factor) or may_change

    def tell(self, plan: Plan) -> None:
        """Say what the plan changes."""
        summary.tell(self._scaler, plan, self._facts, self._released, self._filled)
