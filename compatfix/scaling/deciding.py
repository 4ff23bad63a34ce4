"""The first micro-batch of a run: gathering the evidence, checking the quirks, and agreeing on the plan."""

from __future__ import annotations

import torch

from compatfix import runs
from compatfix.errors import PatchError
from compatfix.runtime import functions, messages
from compatfix.runtime.protocols import Tensor
from compatfix.scaling import COUNT, summary
from compatfix.scaling.library_loss import COUNTED
from compatfix.scaling.observer import version_of
from compatfix.scaling.plan import LEFT, Evidence, Plan, agree, decide
from compatfix.scaling.scaler import Scaler
from compatfix.scaling.window import Batch


class Deciding:
    """An error here is only noted. It waits for the ranks' exchange, so that all of them stand aside alike."""

    def __init__(self, scaler: Scaler) -> None:
        self._scaler, self._setting = scaler, scaler.setting
        self.error: Exception | None = None
        # Set by the fix that calls an override from before 4.46. A release that drops the count needs no such fix.
        takes_count = functions.takes(self._setting.owners.compute_loss, COUNT)
        self.old_signature = self._setting.quirks.drops_count and not takes_count
        self._labels_version = 0
        self._evidence: Evidence | None = None
        self._proposal: tuple[Plan, Plan] | None = None
        self._zero: Tensor | None = None
        self._stock = (1.0, 1.0)
        self._reached_backward = False

    def begin(self, batch: Batch) -> None:
        """Note the micro-batch before any override has seen it."""
        self._labels_version = version_of(batch.labels)

    def labels_are_as_drawn(self, batch: Batch, stepped: Tensor | None, prepared: Tensor | None) -> bool:
        """Whether upstream's step was given the drawn labels, and `prepared` them by no more than moving them."""
        if batch.labels is None or prepared is None or stepped is not batch.labels:
            return False
        only_moves = functions.is_upstream(self._setting.trainer._prepare_inputs)
        return prepared is stepped or only_moves or prepared.device != stepped.device

    def propose(self, loss: Tensor, count: Tensor | None, batch: Batch | None, labels: Tensor | None) -> Plan:
        """This rank's plan. `labels` are those that `compute_loss` was given, if they are the batch's own."""
        if batch is None or not isinstance(loss, torch.Tensor):
            plan = self._setting.left("the micro-batch is not from one of Trainer's windows")
            self._proposal = plan, plan
            return plan
        scaler, owners = self._scaler, self._setting.owners
        sighting = scaler.observer.sighting_of(loss)
        scored = sighting.source.labels if sighting and sighting.source else None
        unmasked = not owners.users_code or version_of(batch.labels) == self._labels_version
        found = scaler.read(loss, sighting, batch, own_labels=labels is not None and scored is labels and unmasked)
        counts = [count]
        if sighting and found and found.kind == COUNTED:
            counts += [sighting.count] if owners.library_model else [call.count for call in sighting.calls]
        stock_count = scaler.count_is_stock and all(map(scaler.is_windows_count, counts))
        others = scaler.observer.sightings
        self._evidence = Evidence(batch, count, stock_count, sighting, found, others, self.old_signature)
        self._proposal = decide(self._setting, self._evidence)
        return self._proposal[0]

    def marked(self, loss: Tensor) -> Tensor:
        """The same loss plus a zero, whose gradient will show what upstream's step multiplies by."""
        if self._proposal is None or self._proposal[0].kind == LEFT or not loss.requires_grad:
            return loss
        self._zero = loss.new_zeros((), requires_grad=True)
        return loss + self._zero

    def check(self, handed: Tensor, count: Tensor | None, divisor: int) -> None:
        """Hold the table of quirks against what upstream's step hands to `backward`."""
        self._reached_backward = True
        gradient, logged = self._setting.quirks.scales(self._setting.trainer, count)
        self._stock = gradient / divisor, logged
        if self._zero is not None:
            slope = float(torch.autograd.grad(handed, self._zero, retain_graph=True)[0])
            if abs(slope / gradient - 1) > 0.01:  # bf16 rounds by less
                raise PatchError(f"training_step multiplies the loss by {slope:.3g}, where {gradient:.3g} is expected")

    def agree(self) -> tuple[Plan, str | None]:
        """The plan of all ranks; and, if one of them met an error, that as a reason."""
        own = self._proposal if self._reached_backward else None, self.error and runs.describe(self.error)
        answers = runs.from_all_ranks(self._setting.trainer, own)
        if reason := next((reason for _, reason in answers if reason), None):
            return self._setting.left(reason), reason
        return agree(self._setting, [proposal for proposal, _ in answers]), None

    def keeps_observing(self, plan: Plan) -> bool:
        """Whether later micro-batches need the observer too."""
        others = self._evidence.others if self._evidence else []
        # Code that was compiled with the recorder would be compiled again without it.
        traced = any(call.compiled for one in others for call in one.calls)
        return (
            traced
            or bool(plan.added_factor)
            or (plan.library and plan.kind != LEFT and self._setting.owners.users_code)
        )

    def tell(self, plan: Plan) -> None:
        """Say what the plan changes."""
        try:
            summary.tell(self._setting, plan, self._evidence, self._scaler.window, self._stock)
        except Exception as error:  # only the message is lost, so the ranks stay alike
            messages.say_once(f"the plan is in force, but could not be described: {runs.describe(error)}.")
