"""The steps of a loop that is written by hand around an Accelerator, for a listener."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from compatfix.core import models
from compatfix.core.calls import Call
from compatfix.core.fix import TRAINING, Hook
from compatfix.core.gate import Stages
from compatfix.core.hooking import hooked
from compatfix.core.patching import Patcher
from compatfix.core.protocols import Accelerator, Module, Tensor
from compatfix.core.state import process
from compatfix.training.runs.batches import field
from compatfix.training.runs.loop import Listener, innermost, model_inputs, tokenizer_in

_loops: weakref.WeakKeyDictionary[Accelerator, AccelerateLoop] = weakref.WeakKeyDictionary()
STARTS = Stages[Call]("start of a loop")  # the result is the new loop


class AccelerateLoop:
    """A `loop.Loop`: the first optimizer that an Accelerator prepared, with the model whose tensors it holds."""

    name, gpus, arguments, gradient_scale = "accelerate", 1, None, 1.0
    is_sft = False
    scores_with_model = False  # until a gradient is seen to pass through the loss that the model made

    def __init__(self, accelerator: Accelerator, model: Module) -> None:
        self._accelerator, self._wrapped = weakref.ref(accelerator), weakref.ref(model)
        self.optimizer = accelerator._optimizers[0]
        self.facts, self.step = process.begin(), 0
        self._listeners: list[Listener] = []
        self._hooks = ExitStack()
        self._forward = ExitStack()
        self._stepped, torch = False, sys.modules["torch"]
        self._is_compiling = (
            getattr(getattr(torch, "compiler", None), "is_compiling", None) or torch._utils.is_compiling
        )
        self._is_grad_enabled, self._is_tracing = torch.is_grad_enabled, torch.jit.is_tracing
        innermost(self.optimizer).register_step_post_hook(partial(_stepped, weakref.WeakMethod(self._after_step)))

    @property
    def accelerator(self) -> Accelerator:
        return self._accelerator()  # type: ignore[return-value]

    @property
    def model(self) -> Module:
        return models.without_torch_wrappers(self._wrapped())  # type: ignore[arg-type]

    @property
    def compiled(self) -> bool:
        return any(map(models.is_compiled, self._wrapped().modules()))  # type: ignore[union-attr]

    @property
    def engine(self) -> str | None:
        kind, accelerator = self.accelerator.distributed_type.value, self.accelerator
        if not self.ranks_differ:
            return None
        plain = "DDP" if accelerator.num_processes > 1 else "one device"
        return {"FSDP": "FSDP", "DEEPSPEED": "DeepSpeed"}.get(kind, plain if kind.startswith(("NO", "MULTI")) else None)

    @property
    def ranks_differ(self) -> bool:
        """Whether each rank is to get data of its own."""
        parallelism = getattr(self.accelerator, "parallelism_config", None)
        shared = any((getattr(parallelism, f"{kind}_size", 1) or 1) > 1 for kind in ("tp", "cp", "sp"))
        return not shared and not getattr(self.model, "_tp_size", None)

    @property
    def optimizers(self) -> int:
        return len(self.accelerator._optimizers)

    @property
    def loader(self) -> Any:
        return self.accelerator.gradient_state.active_dataloader or next(iter(self.accelerator._dataloaders), None)

    @property
    def collator(self) -> Any:
        return getattr(getattr(self.loader, "base_dataloader", self.loader), "collate_fn", None)

    @property
    def tokenizer(self) -> Any:
        return tokenizer_in(getattr(self.collator, "tokenizer", None))

    @property
    def accumulation(self) -> int:
        return self.accelerator.gradient_accumulation_steps

    @property
    def saves(self) -> bool:
        return bool(self.accelerator.is_main_process)

    def listen(self, listener: Listener) -> Callable[[], None]:
        if not self._listeners:
            model: Any = self._wrapped()
            self._hooks.enter_context(hooked(model, self._before_forward, before=True))
            self._hooks.enter_context(hooked(model, self._after_forward))
            self._hooks.enter_context(innermost(self.optimizer).register_step_pre_hook(self._before_step))
        self._listeners.append(listener)

        def stop() -> None:
            self._listeners = [one for one in self._listeners if one is not listener]
            if not self._listeners:
                self.close()

        return stop

    def close(self) -> None:
        """Take every hook off the model."""
        self._listeners = []
        self._forward.close()
        self._hooks.close()

    @contextmanager
    def _telling(self) -> Iterator[list[Listener]]:
        """The listeners; none under a Trainer, which has its own loop."""
        if process.running is not None or self._accelerator() is None or not process.wanted:
            self.close()
        with process.within(self.facts) if self._listeners else nullcontext():
            yield self._listeners

    def _before_forward(self, model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._is_compiling() or self._is_tracing() or not self._is_grad_enabled():
            return
        self._forward.close()  # one that raised
        with self._telling() as listeners:
            for listener in listeners:
                inputs = model_inputs(args, kwargs)
                self._forward.enter_context(listener.micro_batch(inputs))
                listener.forward(inputs)

    def _after_forward(self, model: Module, args: object, kwargs: object, outputs: object) -> None:
        if not self._is_compiling() and not self._is_tracing():
            self._forward.close()
            if (loss := field(outputs, "loss")) is not None and loss.requires_grad and not self.scores_with_model:
                loss.register_hook(lambda _: setattr(self, "scores_with_model", True))

    def backward(self, stock: Callable[..., None], loss: Tensor, **options: Any) -> None:
        """Wraps the accelerator's. DeepSpeed steps within it, and once for each part of its shard."""
        if self._listeners:
            with self._telling() as listeners:
                for listener in listeners:
                    listener.before_backward()
                    listener.loss(loss.detach() / self.accumulation)
        stock(self.accelerator, loss, **options)
        if self.accelerator.distributed_type.value == "DEEPSPEED" and self.accelerator.sync_gradients:
            self._update(False)

    def _before_step(self, *_: object) -> None:
        with self._telling() as listeners:
            for listener in () if self._stepped else listeners:
                listener.gradients()
        self._stepped = True

    def _after_step(self) -> None:
        if self._accelerator() and self.accelerator.distributed_type.value != "DEEPSPEED":
            # A fused optimizer is stepped even after an overflow, and skips by itself.
            self._update(bool(self._listeners and getattr(innermost(self.optimizer), "found_inf", False)))

    def _update(self, skipped: bool) -> None:
        self.step, self._stepped = self.step + 1, False
        if self._listeners:
            with self._telling() as listeners:
                for listener in listeners:
                    listener.update(skipped, False)


def _stepped(after_step: Callable[[], Any], *_: object) -> None:
    """The optimizer may outlive the loop, and does not keep it alive."""
    if method := after_step():
        method()


def of(accelerator: Accelerator) -> AccelerateLoop | None:
    """The accelerator's loop, if it has one."""
    return _loops.get(accelerator)


def _prepare(stock: Callable[..., Any], accelerator: Accelerator, /, *args: Any, **kwargs: Any) -> Any:
    prepared = stock(accelerator, *args, **kwargs)
    _find_loop(accelerator, prepared)
    return prepared


def _find_loop(accelerator: Accelerator, prepared: Any) -> None:
    loop, optimizers = _loops.get(accelerator), accelerator._optimizers
    if process.running or not optimizers or loop:
        return
    groups = getattr(innermost(optimizers[0]), "param_groups", ())
    held = {id(weight) for group in groups for weight in group["params"]}
    # The models come as they were given, so each is looked up among the results, where it has its wrappers.
    results = [one for one in (prepared if isinstance(prepared, tuple) else [prepared]) if hasattr(one, "_modules")]
    candidates = [one for one in (*results, *accelerator._models) if any(w.requires_grad for w in one.parameters())]
    model = next((candidate for candidate in candidates if not held.isdisjoint(map(id, candidate.parameters()))), None)
    model = (
        next(iter(candidates), None) if model is None else model
    )  # a sharded model's tensors are not the optimizer's
    if model is not None and hasattr(innermost(optimizers[0]), "register_step_pre_hook"):
        loop = _loops[accelerator] = AccelerateLoop(accelerator, model)
        (call := Call(AccelerateLoop, (accelerator, model), {})).result = loop
        STARTS.run(HOOK, call)


def _backward(stock: Callable[..., None], accelerator: Accelerator, /, loss: Tensor, **options: Any) -> None:
    loop = _loops.get(accelerator)
    return loop.backward(stock, loss, **options) if loop else stock(accelerator, loss, **options)


def _free_memory(stock: Callable[..., Any], accelerator: Accelerator, /, *args: Any, **kwargs: Any) -> Any:
    if accelerator in _loops:
        _loops.pop(accelerator).close()
    return stock(accelerator, *args, **kwargs)


def _install(patcher: Patcher, accelerator_module: Any) -> None:
    """Find the loops of every Accelerator."""
    patcher.wrap(accelerator_module.Accelerator, "prepare", _prepare)
    patcher.wrap(accelerator_module.Accelerator, "backward", _backward, takes=("loss",))
    patcher.wrap(accelerator_module.Accelerator, "free_memory", _free_memory)


HOOK = Hook("accelerate.accelerator", _install, "loop", TRAINING)
