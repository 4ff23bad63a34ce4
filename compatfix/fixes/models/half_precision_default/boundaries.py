"""Hooks that cast what passes between a part of a model in float32 and a part in half precision."""

from __future__ import annotations

import copy
import logging
import sys
from functools import partial
from typing import Any

from compatfix.runtime.protocols import Module, Tensor


def _cast(value: Any, source: object, target: object) -> Any:
    """A container without such a tensor is returned as it is."""
    if isinstance(value, sys.modules["torch"].Tensor):
        return value.to(target) if value.dtype == source else value
    if type(value) in (list, tuple):
        items = [_cast(one, source, target) for one in value]
        return value if all(new is old for new, old in zip(items, value)) else type(value)(items)
    if isinstance(value, dict):
        changed = {key: new for key, old in value.items() if (new := _cast(old, source, target)) is not old}
        value = copy.copy(value) if changed else value
        for key, new in changed.items():  # a ModelOutput refuses `update`
            value[key] = new
    return value


class _Hook:
    """Casts from the dtype of one weight to that of another, so it follows a later cast of the model.

    Before `forward` it is given the arguments and the keywords, and after it the arguments and the output.
    """

    def __init__(self, source: Tensor, target: Tensor, before: bool) -> None:
        self.source, self.target, self._before = source, target, before

    def __call__(self, module: Module, args: tuple[Any, ...], last: Any) -> Any:
        return _cast((args, last) if self._before else last, self.source.dtype, self.target.dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Hook:
        return _Hook(copy.deepcopy(self.source, memo), copy.deepcopy(self.target, memo), self._before)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model must load without compatfix, so it gets a function that takes anything and does nothing."""
        return partial, (logging.getLogger("torch").log, logging.NOTSET, "")


def cast_inputs(module: Module, outer: Tensor, inner: Tensor) -> Any:
    """From the dtype of `outer` to that of `inner`. Returns the hook's handle."""
    return module.register_forward_pre_hook(_Hook(outer, inner, before=True), with_kwargs=True)


def cast_outputs(module: Module, outer: Tensor, inner: Tensor) -> Any:
    """From the dtype of `inner` to that of `outer`."""
    return module.register_forward_hook(_Hook(inner, outer, before=False))


def cast_both_ways(module: Module, outer: Tensor, inner: Tensor) -> list[Any]:
    """Both of those."""
    return [cast_inputs(module, outer, inner), cast_outputs(module, outer, inner)]


def dissolve(model: Module) -> None:
    """Give each float32 part of a half-precision model the dtype of the rest, and take its hooks off."""
    for module in model.modules():
        after = [one for one in module._forward_hooks.values() if isinstance(one, _Hook)]
        if after and after[0].target.element_size() < after[0].source.element_size():
            module.to(after[0].target.dtype)
            for hooks in (module._forward_hooks, module._forward_pre_hooks):
                for key in [key for key, one in hooks.items() if isinstance(one, _Hook)]:
                    del hooks[key]
