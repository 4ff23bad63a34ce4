"""A step of any other optimizer: float32 copies stand in its groups, and are then rounded back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from compatfix.core.protocols import Tensor
from compatfix.fixes.models.half_precision_default import rounding
from compatfix.fixes.models.half_precision_default.rounding import Key

_HALF = torch.bfloat16


class _Copies:
    """A context in which the optimizer holds the copies. It is left for the length of a closure."""

    def __init__(self, optimizer: Any, keys: dict[Tensor, Key]) -> None:
        self.optimizer, self.keys = optimizer, keys
        self.copies = {weight: torch.nn.Parameter(weight.detach().float()) for weight in keys}
        self.dtypes = {weight: _dtypes(optimizer.state.get(weight, {})) for weight in keys}
        for weight, copy in self.copies.items():
            vars(copy).update(vars(weight))  # optimizers read marks that scripts put there
            state = optimizer.state.get(weight, {})
            state.update({name: state[name].float() for name, dtype in self.dtypes[weight].items() if dtype == _HALF})
            for history in (value for value in state.values() if isinstance(value, list)):  # as LBFGS keeps
                history[:] = [item.float() if getattr(item, "dtype", None) == _HALF else item for item in history]

    def __enter__(self) -> None:
        for weight, copy in self.copies.items():
            copy.grad = None if weight.grad is None else weight.grad.float()
        self._swap(self.copies)

    def __exit__(self, error: object = None, *_: object) -> None:
        self._swap({copy: weight for weight, copy in self.copies.items()})
        if error:
            return
        with torch.no_grad():
            for weight, copy in self.copies.items():
                weight.copy_(rounding.rounded(copy, self.keys[weight]))
                if copy.grad is None:  # the step has cleared it
                    weight.grad = None

    def _swap(self, replacing: dict[Tensor, Tensor]) -> None:
        for group in self.optimizer.param_groups:
            group["params"][:] = [replacing.get(weight, weight) for weight in group["params"]]
        for weight in [weight for weight in self.optimizer.state if weight in replacing]:
            self.optimizer.state[replacing[weight]] = self.optimizer.state.pop(weight)

    def around(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """The closure runs the model, and may zero the gradients through the optimizer."""

        def on_the_model() -> Any:
            self.__exit__()
            try:
                return closure()
            finally:
                self.__enter__()

        return on_the_model

    def round_state(self) -> None:
        """What has the parameter's shape is kept in its dtype, unless it is the weight itself or the class says no."""
        maker = type(self.optimizer).__module__.partition(".")[0]
        for weight, copy in self.copies.items():
            state, before = self.optimizer.state.get(weight, {}), self.dtypes[weight]
            for number, name in enumerate(sorted(_dtypes(state), key=str), 1):
                value, key = state[name], (*self.keys[weight], number)
                if value.dtype != torch.float32 or maker == "bitsandbytes":
                    continue
                if maker == "transformers":  # Adafactor's is float32, and loading a state dict would round it
                    state[name] = rounding.rounded(value, key).float()
                elif before.get(name) == _HALF or (name not in before and _is_moment(value, copy, maker)):
                    state[name] = rounding.rounded(value, key)


def _dtypes(state: dict[Any, Any]) -> dict[Any, Any]:
    return {name: value.dtype for name, value in state.items() if torch.is_tensor(value) and value.ndim}


def _is_moment(value: Tensor, copy: Tensor, maker: str) -> bool:
    return maker == "torch" or (value.shape == copy.shape and not torch.equal(*map(rounding.local, (value, copy))))


def step(stock: Callable[..., Any], optimizer: Any, keys: dict[Tensor, Key], args: Any, kwargs: Any) -> Any:
    """`keys` has the parameters that are rounded stochastically."""
    copies = _Copies(optimizer, keys)
    args = [copies.around(given) if callable(given) else given for given in args]
    kwargs = {name: copies.around(given) if callable(given) else given for name, given in kwargs.items()}
    try:
        with copies:
            return stock(optimizer, *args, **kwargs)
    finally:
        copies.round_state()
