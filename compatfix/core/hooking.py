"""Forward hooks that leave no trace in a copy of the model."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from compatfix.core.patching import Shadow
from compatfix.core.protocols import Module


@contextmanager
def hooked(model: Module, hook: Callable[..., Any], first: bool = False, before: bool = False) -> Iterator[None]:
    """The hook is given keywords too. A model that is compiled in place gets none, since it would be traced."""

    def state() -> dict[str, Any]:
        kept = dict(earlier())
        kept.pop("__getstate__", None)
        for name in (f"_forward_{'pre_' * before}hooks{ending}" for ending in ("", "_with_kwargs")):
            kept[name] = OrderedDict((key, value) for key, value in kept[name].items() if key != handle.id)
        return kept

    with ExitStack() as stack:
        if getattr(model, "_compiled_call_impl", None) is None:
            earlier = vars(model).get("__getstate__") or partial(getattr(type(model), "__getstate__", vars), model)
            register = model.register_forward_pre_hook if before else model.register_forward_hook
            handle = stack.enter_context(register(hook, with_kwargs=True, prepend=first))
            stack.enter_context(Shadow(model, "__getstate__", state))
        yield
