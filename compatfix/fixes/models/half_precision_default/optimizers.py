"""Finds the optimizers that hold such a model's weights, and chooses how each takes its step."""

from __future__ import annotations

import inspect
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from compatfix.core import code, functions, messages
from compatfix.core.guard import fail_safe, stand_aside
from compatfix.core.patching import Patcher
from compatfix.core.protocols import Tensor
from compatfix.core.state import process
from compatfix.fixes.models.half_precision_default import float32, in_chunks, marks, on_copies
from compatfix.fixes.models.half_precision_default.marks import ID

_BY_VALUE = ("Adam", "AdamW", "SGD", "RMSprop", "Adagrad", "Adamax", "NAdam", "RAdam", "Adadelta")
_KEEPS_PRECISION = ("master", "kahan", "stochastic")  # in a name of an option, an attribute or a part of the state
_COUNT = "rounding_steps"


@dataclass
class _Known:
    steps: int | None = None  # None until the first step, or the first after loading a state that does not tell
    held: list[int] = field(default_factory=list)  # the ids of its bfloat16 parameters, when `chosen` was made
    chosen: set[int] = field(default_factory=set)


_known: weakref.WeakKeyDictionary[Any, _Known] = weakref.WeakKeyDictionary()


def _parameters(optimizer: Any) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _keeps_precision(optimizer: Any) -> bool:
    options = {**vars(optimizer), **optimizer.defaults}
    names = [name for name, value in options.items() if value is not False and value is not None]
    names += code.words(type(optimizer).step) - {word for name in options for word in (name, name.lstrip("_"))}
    return any(word in name.lower() for name in names for word in _KEEPS_PRECISION)


def _contents(value: Any, depth: int = 2) -> Iterator[Any]:
    yield value
    if depth and isinstance(value, (dict, list, tuple, set)):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _contents(item, depth - 1)


def _reaches_past_its_groups(optimizer: Any, held: set[int]) -> bool:
    """Whether its step sees the model, its own list of the parameters, or an inner optimizer, and so not the copies."""
    groups = {id(part) for group in optimizer.param_groups for part in (group, group["params"])}
    own = [value for name, value in vars(optimizer).items() if name not in ("state", "param_groups")]
    outside = inspect.getclosurevars(_update_of(type(optimizer))[1])
    own += [*outside.nonlocals.values(), *outside.globals.values()]
    reached = (item for value in own if id(value) not in groups for item in _contents(value))
    return any(
        isinstance(item, (torch.optim.Optimizer, torch.nn.Module)) or (item if type(item) is int else id(item)) in held
        for item in reached
    )


def _update_of(cls: type) -> tuple[Any, Any]:
    """The class whose `step` makes the update, and that function. An override that calls it only adds to it."""
    owners = [parent for parent in cls.__mro__ if "step" in vars(parent) and parent is not torch.optim.Optimizer]
    steps = [(owner, functions.innermost(vars(owner)["step"])) for owner in owners or [torch.optim.Optimizer]]
    return next((found for found in steps if "step" not in found[1].__code__.co_names), steps[-1])


def _is_by_value(optimizer: Any) -> bool:
    step = _update_of(type(optimizer))[1]
    return any(step is functions.innermost(getattr(torch.optim, name).step) for name in _BY_VALUE)


def _choose(optimizer: Any, held: set[int]) -> set[int]:
    """A head that is trained beside such a model, in its dtype, counts as a part of it."""
    if held.isdisjoint(marks.weights(is_unnamed=True)) or optimizer.defaults.get("differentiable"):
        return set()
    if not _is_by_value(optimizer) and (_keeps_precision(optimizer) or _reaches_past_its_groups(optimizer, held)):
        stand_aside([ID], f"{type(optimizer).__name__} manages the weights in a way of its own", quietly=True)
        return set()
    return held - marks.weights(is_unnamed=False)


def _is_plain(weight: Tensor) -> bool:
    values = getattr(weight, "_local_tensor", weight)
    return isinstance(values, torch.Tensor) and type(values.data) is torch.Tensor and weight.device.type != "xla"


def _steps_in_state(optimizer: Any) -> int:
    counters = (state.get("step") for state in optimizer.state.values() if isinstance(state, dict))
    return max(
        (int(counter) for counter in counters if counter is not None and not getattr(counter, "ndim", 0)), default=0
    )


def _keys(optimizer: Any) -> dict[Tensor, tuple[int, ...]]:
    """For each parameter that is rounded stochastically in this step: the step's number and its own."""
    known, parameters = _known.setdefault(optimizer, _Known()), _parameters(optimizer)
    held = [id(weight) for weight in parameters if weight.dtype == torch.bfloat16 and _is_plain(weight)]
    if held != known.held:
        known.held, known.chosen = held, _choose(optimizer, set(held))
    if not known.chosen:
        return {}
    steps = _steps_in_state(optimizer) if known.steps is None else known.steps
    known.steps = steps + 1
    return {weight: (steps, number) for number, weight in enumerate(parameters) if id(weight) in known.chosen}


def _say() -> None:
    messages.acted(
        ID,
        "the weights were loaded in bfloat16, which rounds small updates away",
        'they are now rounded stochastically, and learn as in float32. Pass dtype="auto" to turn that off',
    )


def _step(stock: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    keys = {}
    with fail_safe(ID):
        keys = _keys(optimizer)
    if not keys:
        return stock(optimizer, *args, **kwargs)
    if not _is_by_value(optimizer):
        is_first = not optimizer.state and not any(map(callable, (*args, *kwargs.values())))
        try:
            result = on_copies.step(stock, optimizer, keys, args, kwargs)
        except (RuntimeError, KeyError):
            if not is_first:
                raise
            optimizer.state.clear()
            _known[optimizer].chosen.clear()
            stand_aside([ID], f"{type(optimizer).__name__} cannot step on float32 copies of the weights")
            return stock(optimizer, *args, **kwargs)
        _say()
        return result
    _say()
    closure = args[0] if args else kwargs.get("closure")
    with torch.enable_grad():
        loss = None if closure is None else closure()
    dense = {weight: key for weight, key in keys.items() if weight.grad is not None and not weight.grad.is_sparse}
    in_chunks.step(stock, optimizer, dense)
    return loss


def _state_dict(stock: Callable[..., Any], optimizer: Any, /) -> Any:
    """The noise follows from the step. Where the state has none, it is an attribute, as a module's version is."""
    saved, steps = stock(optimizer), getattr(_known.get(optimizer), "steps", None)
    if steps is not None and steps != _steps_in_state(optimizer) and type(saved) is dict:
        saved = OrderedDict(saved)
        vars(saved)["_metadata"] = {_COUNT: steps}
    return saved


def _load_state_dict(stock: Callable[..., Any], optimizer: Any, /, state_dict: Any) -> Any:
    _known[optimizer] = _Known(getattr(state_dict, "_metadata", {}).get(_COUNT))
    return stock(optimizer, state_dict)


def install(patcher: Patcher) -> None:
    """Once such a model exists. A class's `step` is wrapped when one of its optimizers is given bfloat16 weights."""
    base, wrapped = torch.optim.Optimizer, weakref.WeakSet[type]()

    def wrap_step(cls: Any) -> None:
        """Inside torch's wrapper, so that hooks on the step see the optimizer as it is."""
        if (owner := _update_of(cls)[0]) in wrapped:
            return
        wrapped.add(owner)
        is_hooked = getattr(step := vars(owner)["step"], "hooked", False)
        ours: Any = patcher.switched(
            step.__wrapped__ if is_hooked else step, torch.compiler.disable(_step), traced=True
        )
        if is_hooked:
            ours = base.profile_hook_step(ours)
            ours.hooked = True
        patcher.set(owner, "step", ours)

    def notice(optimizer: Any) -> None:
        with fail_safe(ID):
            parameters = _parameters(optimizer)
            dtypes = {weight.dtype for weight in parameters}
            if torch.bfloat16 in dtypes:
                wrap_step(type(optimizer))
            if torch.float16 in dtypes and not process.running and not _keeps_precision(optimizer):  # Trainer decides
                fails = "betas" in optimizer.defaults  # Adam's moments underflow, and the weights become NaN
                for model in list(marks.alive):
                    float32.cast_if_float16(model, parameters, fails)
                if any(id(weight) in float32.widened for weight in parameters):
                    float32.cast_beside(parameters)

    def noticing(stock: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = stock(optimizer, *args, **kwargs)
        notice(optimizer)
        return result

    def distributing(stock: Callable[..., None], wrapper: Any, /, module: Any, *args: Any, **kwargs: Any) -> None:
        with fail_safe(ID):  # DDP fixes the dtype, and the optimizer may come after it
            if not process.running:
                float32.cast_if_float16(module)
        stock(wrapper, module, *args, **kwargs)

    patcher.wrap(base, "add_param_group", noticing)
    patcher.wrap(base, "state_dict", _state_dict)
    patcher.wrap(base, "load_state_dict", _load_state_dict)
    patcher.wrap(torch.nn.parallel.DistributedDataParallel, "__init__", distributing)
