"""Further losses that a user's `training_step` takes the gradient of itself, as in adversarial training.

Each is changed by as much as the loss of upstream's step is. So they keep the proportion that they have unpatched,
whatever the user does to them on the way to `backward`. One that is not given the count is changed only beside a mean,
and not if the user's step knows of the accumulation steps: then it is divided by hand.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from compatfix.core import source
from compatfix.core.hooking import hooked
from compatfix.core.patching import Shadow, intercept
from compatfix.core.protocols import Module, Tensor
from compatfix.training.runs.batches import field, is_tensor
from compatfix.training.scaling import ACCUMULATION, COUNT, own_mean, owners, weights
from compatfix.training.scaling.plan import MEAN, Plan
from compatfix.training.scaling.scaler import Scaler
from compatfix.training.scaling.weights import Pass


class FurtherPasses:
    """`observed` and `scaled` are those of `step.Training`."""

    def __init__(self, scaler: Scaler, observed: Callable[..., Tensor], scaled: Callable[..., Any]) -> None:
        self._scaler, self._observed, self._scaled = scaler, observed, scaled
        self._plan: Plan | None = None
        self.came_first = self._counted_first = False  # one came before there was a plan
        own = owners.own_methods(scaler.trainer, "training_step")
        steps = scaler.trainer.args.gradient_accumulation_steps
        by_hand = own_mean.knows_the_steps(own) or any(source.divides_by(one, steps, scaler.trainer) for one in own)
        self._takes_uncounted = not by_hand and not scaler.quirks.undoes_accelerate and scaler.quirks.draws_windows

    @contextmanager
    def scaled_alike(self, model: Module) -> Iterator[None]:
        """For the length of a micro-batch."""
        with intercept(self._scaler.trainer, "compute_loss", self._compute_loss), hooked(model, self._left):
            yield

    def catch_up(self, plan: Plan) -> None:
        """Now that there is a plan, rescale the gradient of the passes that came before it."""
        self._plan = plan
        if self.came_first and self._scaler.engine.local_gradients and (self._counted_first or plan.kind == MEAN):
            self._scaler.engine.rescale(self._ratio() / (1 if self._counted_first else plan.factor))

    def _ratio(self) -> Tensor:
        return self._alike(Pass(self._scaler.window.count), torch.ones(()))

    def _is_further(self, count: Any) -> bool:
        return count is not None and not self._scaler.in_upstreams_step and self._scaler.is_windows_count(count)

    def _compute_loss(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        this = Pass(args[3] if len(args) > 3 else kwargs.get(COUNT))
        rest: list[Any] = []  # the model's outputs, if they are asked for
        if not self._is_further(this.count):
            return method(*args, **kwargs)

        def loss_alone(*args: Any, **kwargs: Any) -> Tensor:
            result = method(*args, **kwargs)
            rest.extend(result[1:] if isinstance(result, tuple) else ())
            return result[0] if isinstance(result, tuple) else result

        with Shadow(self._scaler, "in_upstreams_step", True):  # so that the model's own loss is not scaled as well
            loss = self._observed(this, loss_alone, *args, **kwargs) if self._plan else loss_alone(*args, **kwargs)
        return (self._alike(this, loss), *rest) if rest else self._alike(this, loss)

    def _left(self, model: Module, args: object, kwargs: dict[str, Any], outputs: Any) -> None:
        if self._is_further(kwargs.get(COUNT)) and field(outputs, "loss") is not None:
            outputs["loss"] = self._alike(Pass(kwargs[COUNT]), outputs["loss"])
        elif self._is_uncounted(kwargs.get(COUNT)) and isinstance(outputs, dict) and torch.is_grad_enabled():
            if self._plan is None:
                self.came_first = True
            elif self._plan.kind == MEAN:  # the user may score any of the outputs
                ratio = self._ratio() / self._plan.factor
                for name in [name for name, one in outputs.items() if is_tensor(one) and one.requires_grad]:
                    outputs[name] = outputs[name].clone()
                    outputs[name].register_hook(partial(weights.times, weight=ratio))

    def _is_uncounted(self, count: Any) -> bool:
        scaler = self._scaler
        outside = not scaler.in_upstreams_step and not scaler.old_signature and scaler.window is not None
        return count is None and outside and self._takes_uncounted

    def _alike(self, this: Pass, loss: Tensor) -> Tensor:
        scaler = self._scaler
        if self._plan is None:
            self.came_first = self._counted_first = True
        gradient = scaler.quirks.scales(scaler.quirks.setting(scaler.trainer, this.count))[0]
        divisor = scaler.engine.released_divisor() if ACCUMULATION in scaler.parts else 1
        scaled = is_tensor(loss) and self._scaled(this, loss * gradient, divisor)
        return scaled[0] * (divisor / gradient) if scaled else loss
