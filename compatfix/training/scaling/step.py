"""How a loss becomes a step. Upstream's code runs unpatched, and only what it hands to `backward` is replaced.

    1. What loss is this?  `observer` follows it through compute_loss, and `evidence` makes plain facts of that.
    2. Plan.               `plan.decide` on those facts, in the run's first micro-batch (`deciding`), for all ranks.
    3. Count the window.   `window` counts the targets that the plan names, in the micro-batches that Trainer drew.
    4. Scale.              The release's factor comes off (`quirks`), and the plan's goes on (`weights`).
    5. Log.                What went to `backward` is what the micro-batch adds to the logged loss.

`Training.upstream_step` runs these in that order. From the second micro-batch on, 3 to 5 are all that is left.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from compatfix.core import functions, guard
from compatfix.core.calls import Call
from compatfix.core.patching import Shadow, intercept
from compatfix.core.protocols import Module, Tensor
from compatfix.training import runs
from compatfix.training.runs import engines
from compatfix.training.runs.batches import field, is_tensor
from compatfix.training.scaling import ACCUMULATION, COUNT, TOKEN_COUNT, observer, summary, weights
from compatfix.training.scaling.deciding import Deciding
from compatfix.training.scaling.further_passes import FurtherPasses
from compatfix.training.scaling.plan import COUNTED, LEFT, Plan
from compatfix.training.scaling.rolling_window import RollingWindow, obstacle
from compatfix.training.scaling.scaler import Scaler
from compatfix.training.scaling.weights import Pass
from compatfix.training.scaling.window import ROWS


def start(run: runs.Run) -> None:
    """Subscribes to a run."""
    trainer, engine = run.trainer, engines.for_fixes(run.trainer, run.fix_ids)
    if engine is None:
        return
    training = Training(run, engine)
    run.callback(vars(training).clear)  # its references run in a circle, which would keep the weights alive
    if training.quirks.draws_windows:
        engine.start(run)
        run.intercept(trainer, "get_batch_samples", training.draw)
    elif reason := obstacle(trainer, engine):
        reason = f"before 4.46, micro-batches keep their equal weights with {reason}"
        return guard.stand_aside(run.fix_ids, reason, quietly=True)
    else:
        training.window = RollingWindow(trainer, engine)
        run.intercept(trainer.accelerator, "accumulate", training.window.accumulate)
    run.intercept(trainer, "training_step", training.micro_batch)
    run.keep(scaler=training)


class Training(Scaler):
    """One run."""

    def __init__(self, run: runs.Run, engine: engines.Engine) -> None:
        super().__init__(run, engine)
        self.plan: Plan | None = None
        self._deciding, self._further = Deciding(self), FurtherPasses(self, self.observed, self.scaled)
        self._observes = True

    def draw(self, get_batch_samples: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Wraps Trainer's drawing of a step's micro-batches."""
        batches, count = get_batch_samples(*args, **kwargs)
        self.window = None
        # An override may draw something other than one window.
        if isinstance(batches, list) and 0 < len(batches) <= self.trainer.args.gradient_accumulation_steps:
            self._guarded(self.open_window, batches[:], count, self.plan.totals if self.plan else ())
        return batches, self.window.count if self.window else count

    def micro_batch(self, step: Callable[..., Tensor], model: Module, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Wraps the trainer's `training_step`, which may be an override that calls upstream's any number of times."""
        if self.window:
            self.window.advance(inputs)
        if self.plan is None:
            self._deciding.begin(inputs)
        with self._further.scaled_alike(model) if self.owners.own_step else nullcontext():
            logged = step(model, inputs, *args, **kwargs)
        if self.plan is None:  # upstream's backward was not reached, but the other ranks may be waiting
            self._fix_plan(None, None, {})
        return self.window.leave(logged) if isinstance(self.window, RollingWindow) else logged

    def upstream_step(self, stock: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        """Wraps upstream's own `training_step`, which calls `compute_loss` and then `backward`."""
        trainer, given = self.trainer, Call(stock, (self.trainer, *args), kwargs).named()
        this = Pass(given.get(COUNT), field(given.get("inputs"), "labels"))

        def compute_loss(method: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
            if this.begun or self.failed:  # an override may call itself
                return method(*args, **kwargs)
            this.begun = True
            dropped = self.quirks.drops_count and this.count is not None and ACCUMULATION in self.parts
            if dropped and functions.takes(method, COUNT):
                kwargs.setdefault(COUNT, this.count)
            return self.observed(this, method, *args, **kwargs)  # 1

        def backward(method: Callable[..., None], /, loss: Tensor, **options: Any) -> None:
            if this.computed and this.logged is None:
                if self.plan is None:
                    self._fix_plan(this, loss, options)  # 2
                if scaled := self.scaled(this, loss, self.engine.divisor(options)):  # 3 and 4
                    loss, this.logged = scaled
                    if ACCUMULATION in self.parts:
                        loss, options = self.engine.for_backward(loss, options)
            return method(loss, **options)

        with (
            Shadow(self, "in_upstreams_step", True),
            intercept(trainer, "compute_loss", compute_loss),
            intercept(trainer.accelerator, "backward", backward),
        ):
            released = stock(trainer, *args, **kwargs)
        return released if this.logged is None else this.logged  # 5

    def observed(self, this: Pass, compute_loss: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        """1. Call `compute_loss`, and observe it for as long as the plan needs that."""
        if self._observes:
            labels = field(args[1], "labels") if len(args) > 1 else None
            version = observer.version_of(labels)
            loss, seen = self.observer.run(compute_loss, *args, **kwargs)
            masked = self.owners.users_code and observer.version_of(labels) != version
            self._guarded(self._note, this, loss, seen, None if masked else labels)
        else:
            loss = compute_loss(*args, **kwargs)
        this.computed, plan = True, self.plan or self._deciding.proposal
        if self.engine.replicas > 1 and plan and self.window and is_tensor(loss):
            # A loss of the gathered logits is one loss, even where the count gives it a row for each GPU.
            this.replicas = loss.numel() if self.trainer.label_smoother is self.owners.loss_func is None else 1
            loss = weights.over_replicas(loss, plan, self.window.batch, this.replicas, self.engine.replicas)
        return loss if self.plan else self._deciding.marked(loss)

    def _note(self, this: Pass, loss: Tensor, seen: list[observer.Sighting], labels: Tensor | None) -> None:
        last = observer.find(seen, loss)
        this.main = last.calls[0].loss if last and len(last.calls) == 1 else None
        if self.plan is None:
            self._deciding.propose(this, loss, seen, labels, self._further.came_first)
        elif self.plan.library and self.plan.kind != LEFT and not (last and last.source):
            summary.tell_of_change(self.owners.name)

    def _fix_plan(self, this: Pass | None, handed: Tensor, options: dict[str, Any]) -> None:
        """2. `this` is None on a rank whose first micro-batch did not reach upstream's `backward`."""
        self.plan = self._deciding.agree(this, handed, options)
        self._observes = self._deciding.keeps_observing(self.plan)
        if self.window and not self.failed:
            self._guarded(self.gather, self.plan.totals)
            self._guarded(self._further.catch_up, self.plan)
        if not self.failed:
            self._deciding.tell(self.plan)

    def scaled(self, this: Pass, handed: Tensor, divisor: float) -> tuple[Tensor, Tensor] | None:
        """3 and 4. From what upstream hands to `backward`: its part of the window's loss, and the same for the log."""
        if self.plan is None or self.plan.kind == LEFT or self.failed or self.window is None:
            return None
        return self._guarded(self._weighted, self.plan, this, handed, divisor)  # type: ignore[no-any-return]

    def _weighted(self, plan: Plan, this: Pass, handed: Tensor, divisor: float) -> tuple[Tensor, Tensor]:
        gradient, logged = self.quirks.scales(self.quirks.setting(self.trainer, this.count))
        weight, empty = weights.of(plan, self.window, self.ranks, this)
        if plan.kind != COUNTED:
            self.changes.compare(ACCUMULATION, weight, gradient / divisor)
        elif plan.targets:
            self.changes.compare(TOKEN_COUNT, weight, plan.factor * this.replicas)
        if ACCUMULATION not in self.parts:  # only the count is fixed, and the scale stays the release's
            scaled = weights.times(handed, weight if this.count is not None else 1)
            return scaled, weights.times(scaled.detach(), logged / gradient)
        if plan.added_factor and this.main is not None and this.count is not None:
            added = self.window.weight(ROWS, self.ranks).value * plan.added_factor
            scaled = weights.apart(weights.times(handed, 1 / gradient), this.main / plan.added_factor, weight, added)
        else:
            scaled = weights.times(handed, weight if gradient == 1 else weight / gradient)
        return scaled, weights.logged(scaled, empty)

    def _guarded(self, action: Callable[..., Any], *args: Any) -> Any:
        """An error of compatfix's own ends no run. Before the plan it waits, so that all ranks turn off alike."""
        try:
            return action(*args)
        except Exception as error:
            self._deciding.error = self._deciding.error or error
            return self.fail(error) if self.plan else None
