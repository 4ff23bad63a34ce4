"""Keeps the values that a model's `__init__` computes, for the tensors that its checkpoint lacks.

`from_pretrained` builds a model without initializers (transformers 4) or without memory (5), and expects
`_init_weights` to fill in what it does not load. A user's model fills its tensors in `__init__`. So here that runs once
on the CPU, and only large parameters are left without values as they are registered. `_init_weights` still has the last
word, and the global random state ends as it does unpatched.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from compatfix.core import messages, tensors
from compatfix.core.patching import Patcher
from compatfix.core.protocols import Module, Tensor
from compatfix.core.tensors import Held, address
from compatfix.files.loading import Weights
from compatfix.files.loading.writes import Writes

_LARGE = 2**18  # values, in a parameter of one of torch's or transformers' layers
_BUDGET = 2**28  # values, in all the parameters that are kept


def _is_standard(module: Module) -> bool:
    layers = (torch.nn.Linear, torch.nn.Embedding, torch.nn.modules.conv._ConvNd)
    return isinstance(module, layers) or type(module).__module__.startswith("transformers.")


def _key(held: Held) -> tuple[int, str]:
    return id(held.module), held.name


class Construction:
    """One model that is being loaded. `is_current` is false in another thread, and in a load within this one."""

    def __init__(self, is_current: Callable[[], bool]) -> None:
        self.keeps_parameters = self.keeps_buffers = self.has_begun = False
        self.uses_meta = False  # whether upstream would build the parameters on the meta device
        self._is_current, self._is_built, self._budget = is_current, False, _BUDGET
        self._registered: Any = WeakIdKeyDictionary()  # by parameter: what stands in for it, or None
        self._without_value: set[tuple[int, str]] = set()  # by `_key`
        self._rescued: dict[tuple[int, str], int] = {}  # the tensors that upstream would lose, with their addresses
        self._skipped: set[int] = set()  # addresses, of the tensors whose initializer is not to run
        self._initialized: set[int] = set()  # of those whose initializer upstream would have skipped
        self._written: set[int] = set()  # of those that `_init_weights` wrote to
        self._modules: set[Module] = set()
        self._random = self._global_random = torch.empty(0)

    def may_have_caused(self, error: Exception) -> bool:
        """Whether `__init__` failed in torch, as it does if it copies from a meta tensor into a real one."""
        return self.has_begun and not self._is_built and isinstance(error, (RuntimeError, MemoryError))

    @contextmanager
    def instead_of_meta_device(self) -> Iterator[None]:
        """For transformers 5, where `__init__` draws no random numbers unless it sets a seed."""
        self.uses_meta, state, seed = True, torch.get_rng_state(), torch.initial_seed() ^ 0x5EED

        def initialize_weights(stock: Callable[..., None], model: Module, /) -> None:
            return None if self._is_current() else stock(model)

        with ExitStack() as stack:
            stack.callback((patcher := Patcher()).undo)
            base = sys.modules["transformers.modeling_utils"].PreTrainedModel
            patcher.wrap(base, "initialize_weights", initialize_weights)  # `post_init` skips it only on "meta"
            torch.default_generator.manual_seed(seed)
            try:
                with torch.device("cpu"), self._building():
                    yield
            finally:
                if torch.initial_seed() == seed:
                    torch.set_rng_state(state)
                else:
                    torch.default_generator.manual_seed(torch.initial_seed())

    @contextmanager
    def with_initializers(self, no_init_weights: AbstractContextManager[Any]) -> Iterator[None]:
        """For transformers 4, which turns the functions of `torch.nn.init` off."""
        with no_init_weights, ExitStack() as stack:
            stack.callback((patcher := Patcher()).undo)
            for name, initializer in sys.modules["transformers.modeling_utils"].TORCH_INIT_FUNCTIONS.items():
                if getattr(torch.nn.init, name) is not initializer:
                    patcher.set(torch.nn.init, name, partial(self._initialize, initializer))
            with self._building():
                yield

    def _initialize(self, initializer: Callable[..., Tensor], /, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if address(tensor) and address(tensor) not in self._skipped and self._is_current():
            self._initialized.add(address(tensor))
            with self._side_stream():
                initializer(tensor, *args, **kwargs)
        return tensor

    @contextmanager
    def _side_stream(self) -> Iterator[None]:
        """Draw on from the global random state, or from the last such block if that has not moved, and put it back."""
        with torch.random.fork_rng(devices=[]):
            if torch.equal(state := torch.get_rng_state(), self._global_random.to(state)):
                torch.set_rng_state(self._random)
            yield
            self._global_random, self._random = state, torch.get_rng_state()

    @contextmanager
    def _building(self) -> Iterator[None]:
        self.has_begun = True
        with torch.nn.modules.module.register_module_parameter_registration_hook(self._register):
            yield
        self._is_built = True
        for one in (one for module in self._modules for one in tensors.own(module)):
            is_kept = one.is_parameter and self.uses_meta and not one.tensor.is_meta
            if is_kept or address(one.tensor) in self._initialized:
                self._rescued[_key(one)] = address(one.tensor)

    def _register(self, module: Module, name: str, parameter: Tensor) -> Tensor | None:
        if not self._is_current() or torch.nn.parameter.is_lazy(parameter):
            return None
        self._modules.add(module)
        if parameter not in self._registered:
            self._registered[parameter] = None
            most = min(_LARGE, self._budget) if _is_standard(module) else self._budget
            if self.keeps_parameters and parameter.numel() <= most and type(parameter) is torch.nn.Parameter:
                self._budget -= parameter.numel()
            elif self.uses_meta and not parameter.is_meta:
                options = {**vars(parameter), "requires_grad": parameter.requires_grad}
                self._registered[parameter] = type(parameter)(parameter.to("meta"), **options)
            else:
                self._skipped.add(address(parameter))
        stand_in = self._registered[parameter]
        if stand_in is not None or parameter.is_meta or address(parameter) in self._skipped:
            self._without_value.add((id(module), name))
        return stand_in

    @contextmanager
    def keeping_values(self, model: Module) -> Iterator[None]:
        """Around the step in which transformers 5 replaces each tensor that it did not load by an empty one."""
        before = list(tensors.held(model))
        yield
        self._rescued.clear()
        for one in before:
            new = getattr(one.module, one.name)
            if new is one.tensor or not (self.keeps_parameters if one.is_parameter else self.keeps_buffers):
                continue
            if address(one.tensor) and address(new):
                new.data.copy_(one.tensor.data)
                self._rescued[_key(one)] = address(new)
            else:
                self._without_value.add(_key(one))

    def release(self, model: Module, missing: Container[str]) -> None:
        """For transformers 4, whose `_init_weights` must draw no random numbers for what is about to be loaded."""
        parameters = dict(model.named_parameters(remove_duplicate=False))
        kept = {id(parameter) for path, parameter in parameters.items() if path in missing}
        stand_ins: dict[int, Tensor] = {}
        for entry in tensors.held(model) if self.uses_meta else ():
            if _key(entry) in self._rescued and entry.is_parameter and id(entry.tensor) not in kept:
                empty = torch.nn.Parameter(entry.tensor.to("meta"), entry.tensor.requires_grad)
                entry.module._parameters[entry.name] = stand_ins.setdefault(id(entry.tensor), empty)

    @contextmanager
    def initializing(self, module: Module) -> Iterator[None]:
        """Around `_init_weights` for one module. A large layer that it does not know gets torch's default values."""
        if getattr(module, "_is_hf_initialized", False):
            yield
            return
        with Writes(self._written):
            yield
        own = list(tensors.own(module))
        waiting = [one for one in own if not getattr(one.tensor, "_is_hf_initialized", False) and address(one.tensor)]
        empty = [one for one in waiting if _key(one) in self._without_value]
        is_untouched = len(waiting) == len(own) and self._written.isdisjoint(address(one.tensor) for one in own)
        if empty and is_untouched and self.keeps_parameters and hasattr(module, "reset_parameters"):
            with self._side_stream():
                module.reset_parameters()
            self._rescued.update({_key(one): address(one.tensor) for one in own})

    def report(self, fix_id: str, weights: Weights, parameters: bool) -> None:
        """Say which of the model's `parameters`, or else its buffers, were rescued, and which have no value."""
        model_name, kind = type(weights.model).__name__, "parameters" if parameters else "buffers"
        for entry in tensors.held(weights.model):
            is_loaded = entry.is_persistent and entry.path not in weights.missing
            place = self._rescued.get(_key(entry), address(entry.tensor))
            if is_loaded or entry.is_parameter != parameters or not place or place in self._written:
                continue
            if _key(entry) in self._rescued:
                was = f"from_pretrained would have left {kind} of {model_name} uninitialized"
                messages.acted(fix_id, was, "they now have their values from __init__")
            elif _key(entry) in self._without_value and getattr(weights.model, "hf_device_map", None) is None:
                messages.alarm(f"{fix_id}: {entry.path} of {model_name} has no value. Set it in _init_weights.")
