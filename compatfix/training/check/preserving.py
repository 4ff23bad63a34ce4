"""Puts back everything that a trial step changes."""

from __future__ import annotations

import copy
import random
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy
import torch
from accelerate.state import AcceleratorState, GradientState

_DEPTH, _LARGEST = 4, 100_000


def _keep_contents(stack: ExitStack, container: Any, depth: int = _DEPTH) -> None:
    """Restore a plain container, and those in it, in place: hooks' handles and callers hold the objects themselves."""
    keep_generator(stack, container)
    if depth == 0 or not isinstance(container, (dict, list, set, deque)) or len(container) > _LARGEST:
        return
    if isinstance(container, dict):
        if type(container).__module__ not in ("builtins", "collections"):
            return  # a DatasetDict or a model's output
        saved: Any = dict(container)
        inner = [value for key, value in saved.items() if not str(key).endswith("_dataset")]
    else:
        saved = inner = list(container)

    def restore() -> None:
        container.clear()
        (container.update if isinstance(container, (dict, set)) else container.extend)(saved)

    stack.callback(restore)
    for value in inner:
        _keep_contents(stack, value, depth - 1)


def keep_generator(stack: ExitStack, thing: Any) -> None:
    """Restore a random generator of the user's own."""
    if isinstance(thing, (torch.Generator, numpy.random.RandomState)):
        stack.callback(thing.set_state, thing.get_state())
    elif type(thing) is random.Random:
        stack.callback(thing.setstate, thing.getstate())
    elif isinstance(thing, numpy.random.Generator):
        stack.callback(setattr, thing.bit_generator, "state", thing.bit_generator.state)


def keep_loader(stack: ExitStack, loader: Any, depth: int = _DEPTH) -> None:
    """Restore the generators and epochs of a data loader, its samplers and its dataset."""
    attributes = getattr(loader, "__dict__", {})
    for name, value in attributes.items():
        keep_generator(stack, value)
        if name in ("epoch", "iteration"):
            stack.callback(attributes.__setitem__, name, value)
        elif depth and name.endswith(("sampler", "dataloader", "dataset")):
            keep_loader(stack, value, depth - 1)


def _keep_modules(stack: ExitStack, roots: list[Any]) -> None:
    modules = {id(module): module for root in roots for module in root.modules()}.values()
    configs = (vars(module).get(name) for module in modules for name in ("config", "generation_config"))
    for holder in [*modules, *{id(config): config for config in configs if hasattr(config, "__dict__")}.values()]:
        _keep_contents(stack, vars(holder))
    for module in modules:
        for buffer in module.buffers(recurse=False):
            stack.callback(_restore_buffer, buffer, _on_host(buffer))
        for weight in module.parameters(recurse=False):
            stack.callback(setattr, weight, "grad", weight.grad)
            stack.callback(weight.requires_grad_, weight.requires_grad)
            weight.grad = None


def _on_host(buffer: Any) -> Any:
    """A quantised model keeps its weights in buffers, and its device has no room for a second copy."""
    return buffer if buffer.is_meta else buffer.detach().to("cpu", copy=True)


def _restore_buffer(buffer: Any, value: Any) -> None:
    if not buffer.is_meta and not torch.equal(buffer.cpu(), value):
        buffer.data.copy_(value)


def _keep_random_state(stack: ExitStack) -> None:
    stack.callback(random.setstate, random.getstate())
    stack.callback(numpy.random.set_state, numpy.random.get_state())
    stack.callback(torch.set_rng_state, torch.get_rng_state())
    if torch.cuda.is_available():
        stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
    if torch.backends.mps.is_available():
        stack.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())


def reseed(seed: int) -> None:
    """Seed every generator that `preserved` restores."""
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


@contextmanager
def preserved(trainer: Any, **arguments: Any) -> Iterator[None]:
    """Inside, the trainer has a copy of its arguments with these changes, and an accelerator made from that."""
    with ExitStack() as stack:
        _keep_random_state(stack)
        _keep_modules(stack, [value for value in vars(trainer).values() if isinstance(value, torch.nn.Module)])
        for shared in (vars(trainer), GradientState._shared_state, AcceleratorState._shared_state):
            _keep_contents(stack, shared)
        for tensor in (value for value in vars(trainer).values() if type(value) is torch.Tensor):
            stack.callback(_restore_buffer, tensor, _on_host(tensor))
        trainer.args = copy.copy(trainer.args)
        config = copy.deepcopy(getattr(trainer.args, "accelerator_config", None))
        (getattr(config, "gradient_accumulation_kwargs", None) or {}).pop("num_steps", None)
        vars(trainer.args).update(arguments, accelerator_config=config)
        trainer.create_accelerator_and_postprocess()
        state = trainer.accelerator.state
        state.dynamo_plugin = copy.copy(state.dynamo_plugin)
        state.dynamo_plugin.backend = type(state.dynamo_plugin.backend).NO  # nothing is worth compiling for one step
        yield
