"""One optimizer step through Trainer's real loop, with an optimizer that moves nothing."""

from __future__ import annotations

import copy
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_pre_hook

from compatfix.core import models
from compatfix.core.patching import Shadow, intercept
from compatfix.training import runs
from compatfix.training.check import generating
from compatfix.training.check.preserving import preserved, reseed
from compatfix.training.check.sample import CannotTell
from compatfix.training.runs.loop import Listener
from compatfix.training.runs.trainer_loop import TrainerLoop
from compatfix.training.scaling import graph
from compatfix.training.watch.seen import Seen
from compatfix.training.watch.watching import Sampler

_CHECKPOINTING = ("gradient", "activation")
_NO = transformers.IntervalStrategy.NO
_ONE_QUIET_STEP = {
    "max_steps": 20,  # it stops at the first that is taken: fp16 skips some, until its loss scale fits
    "max_grad_norm": 0.0,
    "logging_strategy": transformers.IntervalStrategy.STEPS,
    "logging_steps": 1,
    "logging_nan_inf_filter": False,
    "save_strategy": _NO,
    "eval_strategy": _NO,
    "evaluation_strategy": _NO,
    "eval_on_start": False,
    "load_best_model_at_end": False,
    "push_to_hub": False,
    "auto_find_batch_size": False,
    "debug": [],
}


class Difference(NamedTuple):
    """A step relative to the reference, and the constants that its loss was divided by."""

    gradient_factor: float
    loss_factor: float
    direction: float
    constants: set[float]

    def __str__(self) -> str:
        factors = f"gradient x{self.gradient_factor:.3g}, logged loss x{self.loss_factor:.3g}"
        return f"{factors}, direction {self.direction:.1%} apart"

    def within(self, tolerance: float) -> bool:
        """Whether the two steps are the same but for rounding."""
        return max(abs(self.gradient_factor - 1), abs(self.loss_factor - 1), self.direction) < tolerance


def tolerance(trainer: Any) -> float:
    """What rounding can explain at the precision of this run."""
    halves = any(weight.dtype != torch.float32 and weight.element_size() < 4 for weight in trainer.model.parameters())
    if halves or trainer.accelerator.mixed_precision != "no":
        return 5e-2
    return 1e-3 if trainer.args.device.type == "cpu" else 1e-2  # TF32


class Reference:
    """The step on one batch. It holds the only copy of a gradient."""

    def __init__(self, trainer: Any, batch: Any) -> None:
        self._trainer = trainer
        self._gradients: list[Any] = []
        self.loss, self.constants = _step(trainer, [batch], 0, self._gradients.extend)
        self._length = _length(self._gradients)
        if not (self._length and math.isfinite(self._length) and math.isfinite(self.loss)):
            raise CannotTell(
                f"on the sampled examples, the loss is {self.loss} and the gradient's norm {self._length}."
            )

    def compare(self, batches: list[Any], seed: int = 0) -> Difference:
        """Take a step on these micro-batches, and measure it against the reference."""
        figures: list[float] = []

        def measure(gradients: list[Any]) -> None:
            factor = _length(gradients) / self._length
            apart = _length(_minus(one, other, factor) for one, other in zip(gradients, self._gradients))
            figures.extend((factor, apart / (factor * self._length) if factor else math.inf))

        loss, constants = _step(self._trainer, batches, seed, measure)
        if not all(map(math.isfinite, (*figures, loss))):
            raise CannotTell(f"the accumulated step has the loss {loss} and a gradient x{figures[0]}.")
        # A policy's loss is zero but for rounding.
        logged = loss / self.loss if abs(self.loss) > 1e-5 else 1 + loss - self.loss
        return Difference(figures[0], logged, figures[1], constants)


def watched(trainer: Any, batches: list[Any]) -> Seen:
    """What the watch sees of a step on these micro-batches, as far as that goes without moving a weight."""
    optimizer, arguments = trainer.optimizer, trainer.args
    sampler = Sampler(TrainerLoop(trainer), lambda: optimizer)
    _step(trainer, batches, 0, lambda gradients: None, sampler)
    if sampler.error:
        raise sampler.error
    step = sampler.step
    if (
        optimizer is None
        and not getattr(trainer, "optimizer_cls_and_kwargs", None)
        and "adamw_torch" in arguments.optim
    ):
        step.optimizer, step.peak_rate = "torch.optim.AdamW", arguments.learning_rate
    sampler.seen.batches = []  # they did not come from the run's own workers
    sampler.seen.steps, sampler.seen.ranks = [step], runs.from_all_ranks(trainer, sampler.note(step))
    return sampler.seen


def _dense(gradient: Any) -> Any:
    return (gradient.to_dense() if gradient.is_sparse else gradient).float()


def _length(gradients: Iterable[Any]) -> float:
    return math.sqrt(sum(float(_dense(gradient).norm()) ** 2 for gradient in gradients if gradient is not None))


def _minus(one: Any, other: Any, factor: float) -> Any:
    if one is None or other is None:
        return one if other is None else other * factor
    return _dense(one) - _dense(other) * factor


def _step(
    trainer: Any, batches: list[Any], seed: int, take: Callable[[list[Any]], None], listener: Listener | None = None
) -> tuple[float, set[float]]:
    """The logged loss, and the constants that every micro-batch's loss was divided by. `take` gets the gradients."""
    weights = [weight for weight in trainer.model.parameters() if weight.requires_grad]
    taken: list[bool] = []
    constants: list[set[float]] = []

    class Taking(torch.optim.SGD):
        def step(self, closure: Any = None) -> None:
            if not taken:
                taken.append(True)
                trainer.control.should_training_stop = True
                take([weight.grad for weight in weights])
            for weight in weights:
                weight.grad = None

    def refuse_others(optimizer: Any, *arguments: Any) -> None:
        if not isinstance(getattr(optimizer, "optimizer", optimizer), Taking):
            raise CannotTell("the trainer steps an optimizer of its own, which would move the weights.")

    def compute_loss(method: Any, *args: Any, **kwargs: Any) -> Any:
        loss = method(*args, **kwargs)
        constants.append(_constants(loss))
        return loss

    def on_train_begin(method: Any, *args: Any, **kwargs: Any) -> Any:
        # Only now, so that it wraps the override as the fixes have found and adapted it.
        stack.enter_context(intercept(trainer, "compute_loss", compute_loss))
        if listener:
            stack.callback(TrainerLoop(trainer).listen(listener))
        return method(*args, **kwargs)

    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        steps = {"gradient_accumulation_steps": len(batches), "output_dir": folder}
        stack.enter_context(preserved(trainer, **steps, **_ONE_QUIET_STEP))
        stack.enter_context(register_optimizer_step_pre_hook(refuse_others))
        stack.enter_context(_without_dropout(trainer.model))
        generating.as_generated(trainer, len(batches))
        _isolate(trainer, Taking(weights, lr=0.0), copy.deepcopy(batches))
        reseed(seed)
        stack.enter_context(intercept(trainer.callback_handler, "on_train_begin", on_train_begin))
        loss = transformers.Trainer.train(trainer).training_loss
    if not taken:
        raise CannotTell("the optimizer did not step; with fp16, the gradient overflowed at every loss scale.")
    return loss, set.intersection(*constants) if constants else set()


def _isolate(trainer: Any, optimizer: Any, batches: list[Any]) -> None:
    """Cut the trainer off from its optimizer, data, callbacks and logs. `preserved` undoes this."""
    handler = copy.copy(trainer.callback_handler)
    handler.callbacks = [transformers.DefaultFlowCallback()]
    loader = torch.utils.data.DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)
    vars(trainer).update(
        optimizer=optimizer,
        lr_scheduler=torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0),
        _created_lr_scheduler=False,
        callback_handler=handler,
        control=transformers.TrainerControl(),
        state=transformers.TrainerState(),
        model_init=None,
        neftune_noise_alpha=None,
        get_train_dataloader=lambda: loader,
    )
    for method in ("create_optimizer", "create_scheduler", "create_optimizer_and_scheduler", "log"):
        vars(trainer)[method] = lambda *args, **kwargs: None


def _constants(loss: Any) -> set[float]:
    return {
        round(1 / scalar, 4) for term in graph.terms(loss) or [] if term.written for scalar in term.scalars if scalar
    }


@contextmanager
def _without_dropout(model: Any) -> Iterator[None]:
    """Evaluation mode, except where training mode decides the loss, the memory or whether there is a backward pass."""
    outermost = (model, models.unwrap(model))

    def train(mode: bool = True) -> Any:
        for module in model.modules():
            checkpoints = any(getattr(module, f"{kind}_checkpointing", None) is True for kind in _CHECKPOINTING)
            module.training = mode and (module in outermost or checkpoints or isinstance(module, torch.nn.RNNBase))
            rates = [name for name, value in vars(module).items() if "drop" in name and isinstance(value, float)]
            vars(module).update(dict.fromkeys(rates, 0.0))
        return model

    with Shadow(model, "train", train), Shadow(torch.nn.functional, "dropout", lambda input, *args, **kwargs: input):
        yield
