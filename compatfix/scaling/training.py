"""A training run. Upstream's step runs as released; what it hands to `backward` is scaled, and that is logged."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers.trainer_utils import has_length

from compatfix import runs
from compatfix.runs import engines
from compatfix.runs.engines import Engine
from compatfix.runtime import functions, messages
from compatfix.runtime.patching import intercept
from compatfix.runtime.protocols import Module, Tensor, Trainer
from compatfix.scaling import ACCUMULATION, COUNT, PARTS, SCALER, counts, rolling_window
from compatfix.scaling.deciding import Deciding
from compatfix.scaling.library_loss import COUNTED, MEAN
from compatfix.scaling.observer import version_of
from compatfix.scaling.plan import LEFT, Plan
from compatfix.scaling.rolling_window import RollingWindow
from compatfix.scaling.scaler import Scaler
from compatfix.scaling.window import BATCHES, ROWS, Batch, Weight, Window, field, on_device_of


def start(run: runs.Run) -> None:
    """Subscribes to a run."""
    trainer = run.trainer
    engine = engines.for_fixes(trainer, run.fix_ids)
    if engine is None:
        return
    training = Training(run, engine)
    quirks = training.setting.quirks
    if ACCUMULATION in run.fix_ids and quirks.rounds_steps_down:
        run.intercept(trainer, "get_train_dataloader", partial(_warn_of_short_run, trainer, quirks.draws_windows))
    if quirks.draws_windows:
        engine.start(run)
        run.intercept(trainer, "get_batch_samples", training.draw)
    elif obstacle := rolling_window.obstacle(trainer, engine):
        runs.stand_aside(
            run.fix_ids, f"before 4.46, micro-batches keep their equal weights with {obstacle}", quietly=True
        )
        return
    else:
        training.rolling = RollingWindow(trainer, engine)
        run.intercept(trainer.accelerator, "accumulate", training.accumulate)
    run.intercept(trainer, "training_step", training.micro_batch)
    run.intercept(trainer, "compute_loss", training.compute_loss)
    run.intercept(trainer.accelerator, "backward", training.backward)
    run.keep(SCALER, training)
    training.installed = trainer.compute_loss
    run.callback(vars(training).clear)  # its references run in a circle, which would keep the weights alive


class Step:
    """One call of upstream's `training_step`."""

    __slots__ = ("count", "labels", "logged", "main", "replicas", "stage")
    BEGUN, HAS_LOSS, DONE = range(3)

    def __init__(self, labels: Tensor | None, count: Tensor | None) -> None:
        self.labels, self.count, self.stage, self.replicas = labels, count, Step.BEGUN, 1
        self.main: Tensor | None = None  # the counted part of a loss that a mean was added to
        self.logged: Callable[[Tensor], Tensor] | None = None


class Training(Scaler):
    """The wrappers of one run. Those of `compute_loss` and `backward` act only when upstream's step calls them."""

    def __init__(self, run: runs.Run, engine: Engine) -> None:
        super().__init__(run, engine)
        self.plan: Plan | None = None
        self.rolling: RollingWindow | None = None
        self.installed: Callable[..., Any] | None = None  # the trainer's compute_loss with ours around it
        self.deciding: Deciding | None = Deciding(self)  # until there is a plan
        self._step: Step | None = None
        self._observes = True

    def draw(self, get_batch_samples: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Note the micro-batches of a step, and run the window's collectives."""
        batches, count = get_batch_samples(*args, **kwargs)
        self.window = None
        # An override may draw something other than one window.
        if not isinstance(batches, list) or not 0 < len(batches) <= self.trainer.args.gradient_accumulation_steps:
            return batches, count
        self.window, self.count_is_stock = Window(batches[:], count), count is self.stock_count
        if self.replaces_count or self.setting.ranks > 1:
            self._count(self.window, first_sight=True)
        return batches, self.window.count

    def _count(self, window: Window, first_sight: bool) -> None:
        replaces = first_sight and self.replaces_count
        kinds = (*(counts.EVERY_KIND if replaces else ()), *(self.plan.gathers if self.plan else ()))
        try:
            if kinds and self.setting.ranks > 1:
                window.gather(self.trainer.accelerator, tuple(dict.fromkeys(kinds)))
            if replaces and self.count_is_stock and not self.failed:
                counts.replace(self.setting, window)
        except Exception as error:
            self._met(error)

    def _met(self, error: Exception) -> None:
        if self.deciding:
            self.deciding.error = self.deciding.error or error
        else:
            self.fail(error)

    def accumulate(self, stock: Callable[..., Any], *models: Module) -> Any:
        """Have accelerate reduce gradients on the batch that Trainer steps after; they differ in a very short epoch."""
        accelerator = self.trainer.accelerator
        accelerator.step = (
            accelerator.gradient_accumulation_steps - 1 if self.rolling and self.rolling.next_is_last() else 0
        )
        return stock(*models)

    def micro_batch(
        self, training_step: Callable[..., Tensor], model: Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        """Runs once a micro-batch, however often an override calls upstream's step."""
        if self.window:
            self.window.advance()
        if self.rolling:
            self.rolling.enter(inputs)
        if self.deciding:
            self.deciding.begin(Batch(inputs))
        logged = training_step(model, inputs, *args, **kwargs)
        if self.deciding:  # upstream's backward was not reached, but the other ranks may be waiting
            self._fix_plan(self.deciding)
        return self.rolling.leave(logged) if self.rolling else logged

    def upstream_step(self, stock: Callable[..., Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """Call upstream's `training_step`."""
        trainer = self.trainer
        labels = field(args[1] if len(args) > 1 else kwargs.get("inputs"), "labels") if self.deciding else None
        step = self._step = Step(labels, args[2] if len(args) > 2 else kwargs.get(COUNT))
        try:
            if trainer.compute_loss is self.installed:
                logged = stock(trainer, *args, **kwargs)
            else:  # a callback has wrapped it since, and the loss that counts is the outermost
                with intercept(trainer, "compute_loss", self.compute_loss):
                    logged = stock(trainer, *args, **kwargs)
        finally:
            self._step = None
        return logged if step.logged is None else step.logged(logged)

    def compute_loss(self, method: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        """Observe the loss for as long as the plan needs that."""
        step = self._step
        if step is None or step.stage != Step.BEGUN or self.failed:
            return method(*args, **kwargs)
        step.stage = Step.HAS_LOSS
        dropped = COUNT not in kwargs and step.count is not None and self.setting.quirks.drops_count
        if dropped and ACCUMULATION in self.setting.parts and functions.takes(method, COUNT):
            kwargs[COUNT] = step.count
        if not self._observes:
            loss = method(*args, **kwargs)
            return loss if self.setting.engine.replicas == 1 else self._over_replicas(step, loss, self.plan)
        labels = field(args[1], "labels") if len(args) > 1 else None
        version = version_of(labels)
        try:
            loss = self.observer.run(method, *args, **kwargs)
            try:
                masked = version_of(labels) != version and self.setting.owners.users_code
                return self._note(step, loss, None if masked else labels)
            except Exception as error:
                self._met(error)
                return loss
        finally:
            self.observer.forget()

    def _note(self, step: Step, loss: Tensor, labels: Tensor | None) -> Tensor:
        sighting, plan, window = self.observer.sighting_of(loss), self.plan, self.rolling or self.window
        if sighting and len(sighting.calls) == 1:
            step.main = sighting.calls[0].loss
        if self.deciding:
            batch = window.batch if window else None
            own = batch is not None and self.deciding.labels_are_as_drawn(batch, step.labels, labels)
            plan = self.deciding.propose(loss, step.count, batch, labels if own else None)
            return self.deciding.marked(self._over_replicas(step, loss, plan))
        if plan and plan.library and plan.kind != LEFT and not (sighting and sighting.source):
            messages.say_once(
                f"{plan.loss} handed the library's loss back untouched in the first micro-batch, and now changes it. "
                "All of it keeps the weights of the library's loss, unless you set `trainer.loss_is_scaled_for_ga`.",
                any_rank=True,
            )
        return self._over_replicas(step, loss, plan)

    def _over_replicas(self, step: Step, loss: Tensor, plan: Plan | None) -> Tensor:
        """DataParallel's losses, such that the plain mean which Trainer takes is the micro-batch's mean."""
        window, replicas = self.rolling or self.window, self.setting.engine.replicas
        if replicas == 1 or plan is None or window is None or not isinstance(loss, torch.Tensor):
            return loss
        step.replicas = loss.numel()
        if plan.kind != MEAN or plan.targets is None or plan.targets == BATCHES or loss.numel() == 1:
            return loss
        sizes = window.batch.sizes_by_replica(plan.targets, replicas)
        if sizes is None or len(sizes) != loss.numel():
            return loss
        sizes = on_device_of(loss, sizes).view_as(loss)
        return (loss * (sizes * len(sizes) / sizes.sum().clamp(min=1))).masked_fill(sizes == 0, 0)

    def backward(self, method: Callable[..., None], /, loss: Tensor, **options: Any) -> None:
        """Scale what upstream's step hands over."""
        step = self._step
        if step is None or step.stage != Step.HAS_LOSS:
            return method(loss, **options)
        step.stage = Step.DONE
        if self.deciding:
            try:
                self.deciding.check(loss, step.count, self.setting.engine.divisor(options))
            except Exception as error:
                self._met(error)
            self._fix_plan(self.deciding)
        plan = self.plan
        if plan and plan.kind != LEFT and not self.failed and (self.rolling or self.window):
            try:
                loss, options = self._scaled(plan, step, loss, options)
            except Exception as error:
                self.fail(error)
        return method(loss, **options)

    def _scaled(self, plan: Plan, step: Step, handed: Tensor, options: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
        engine, window = self.setting.engine, self.window
        if ACCUMULATION not in self.setting.parts:  # only the count is mended, and the scale stays the release's
            if window is None or step.count is None or plan.targets is None or not window.has(plan.targets):
                return handed, options
            ratio = on_device_of(handed, window.recount(plan.targets, 1).value)
            step.logged = lambda logged: logged * on_device_of(logged, ratio)
            return handed * ratio, options
        undo = 1 / self.setting.quirks.scales(self.trainer, step.count)[0]
        weighted, empty = self._weighted(plan, step, handed, undo)
        step.logged = partial(_logged, weighted, empty, weighted is not handed)
        return engine.for_backward(weighted, options)

    def _weighted(self, plan: Plan, step: Step, handed: Tensor, undo: float) -> Weight:
        """The micro-batch's part of the window's loss. `handed` times `undo` is what `compute_loss` returned."""
        window: Any = self.rolling or self.window
        if plan.kind == MEAN:
            weight, empty = window.weight(plan.targets, plan.factor * undo, plan.ranks)
        elif plan.kind != COUNTED:
            weight, empty = plan.factor * undo, False
        elif step.count is None or window.count is None:  # a window without labels, for which the model took a mean
            weight, empty = window.weight(BATCHES, undo, plan.ranks)
        else:
            targets = plan.targets if plan.targets and window.has(plan.targets) else None
            weight, empty = window.recount(targets, plan.factor * undo * (step.replicas if targets else 1))
            if plan.added_factor and step.main is not None:
                rows = window.weight(ROWS, plan.added_factor * undo, plan.ranks).value
                main = on_device_of(handed, step.main) * (on_device_of(handed, weight) - on_device_of(handed, rows))
                return Weight(handed * on_device_of(handed, rows) + main / (plan.added_factor * undo), empty)
        unchanged = not isinstance(weight, torch.Tensor) and weight == 1
        return Weight(handed if unchanged else handed * on_device_of(handed, weight), empty)

    def _fix_plan(self, deciding: Deciding) -> None:
        self.deciding = None
        self.plan, failure = deciding.agree()
        if failure:
            self.failed = True
            return runs.give_up(PARTS, failure, deciding.error)
        if self.window:
            self._count(self.window, first_sight=False)
        self._observes = deciding.keeps_observing(self.plan)
        return deciding.tell(self.plan)


def _logged(weighted: Tensor, empty: Tensor | bool, is_ours: bool, released: Tensor) -> Tensor:
    loss = weighted.detach()
    if not isinstance(empty, torch.Tensor):
        return torch.zeros_like(loss) if empty else loss
    return (loss.masked_fill_ if is_ours else loss.masked_fill)(on_device_of(loss, empty), 0)


def _warn_of_short_run(trainer: Trainer, draws_windows: bool, get_train_dataloader: Callable[[], Any]) -> Any:
    """Warn where the number of steps, which these releases round down, ends short of the epochs asked for."""
    loader, arguments = get_train_dataloader(), trainer.args
    steps, epochs = arguments.gradient_accumulation_steps, arguments.num_train_epochs
    batches = len(loader) if arguments.max_steps <= 0 and has_length(loader) else 0
    if batches % steps and (batches > steps or (not draws_windows and epochs > 1)):
        messages.say_once(
            f"an epoch has {batches} batches, which {steps} accumulation steps do not divide. This release rounds its "
            f"steps down, so training ends short of the {epochs:g} epochs asked for. Set max_steps to train for longer."
        )
    return loader
