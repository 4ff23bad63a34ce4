"""Loads a checkpoint, whole or shard by shard, and keeps track of which tensors were restored."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.modules.module import _IncompatibleKeys

from compatfix.files.loading import conversion

_COMPILED = "_orig_mod."


class Loader:
    """Takes the place of one model's `load_state_dict`."""

    def __init__(self, model: Any, checkpoint: str) -> None:
        self._model = model._modules.get("_orig_mod", model)  # a compiled model is saved without its wrapper
        self._unwrapped = self._model is not model
        self._load = self._model.load_state_dict
        self._own = self._model.state_dict()
        self._conversion = conversion.for_model(self._model, self._own, checkpoint)
        self._missing = set(self._own)
        self._unexpected: list[str] = []
        self._counters: set[str] = set()  # such as position_ids, which earlier releases saved
        self._options: dict[str, Any] = {}
        self.used = self.converted = False

    def load(self, stock: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        """Load what only needs another name. Parts of a merged tensor can lie in several shards, so they wait."""
        self.used = True
        self._options = {name: value for name, value in kwargs.items() if name != "strict"}
        renamed = type(state_dict)()
        for key, tensor in state_dict.items():
            name = self._conversion.place(key.removeprefix(_COMPILED) if self._unwrapped else key, tensor)
            self.converted |= name != key
            if name is not None:
                renamed[name] = tensor
        if hasattr(state_dict, "_metadata"):
            renamed._metadata = state_dict._metadata
        return self._take(renamed)

    def _take(self, tensors: Any) -> Any:
        result = self._load(tensors, strict=False, **self._options)
        self._counters.update(
            key for key, one in tensors.items() if torch.is_tensor(one) and not one.is_floating_point()
        )
        # A module's own hooks can accept keys under other names, so its answer counts where it gives one.
        self._missing &= set(result.missing_keys) if result is not None else self._missing - set(tensors)
        self._unexpected += result.unexpected_keys if result is not None else []
        return result

    def finish(self) -> Any:
        """Load the merged tensors, and give the keys that are missing or unexpected in the end."""
        for tensors in self._conversion.merged():
            self._take(tensors)
            del tensors  # before the next group is made
        restored = {_place(tensor) for name, tensor in self._own.items() if name not in self._missing}
        self._missing = {name for name in self._missing if _place(self._own[name]) not in restored}
        return _IncompatibleKeys(sorted(self._missing), self._unexpected)

    def trainable_but_missing(self) -> list[str]:
        """The trainable tensors that were not restored, less those that the model never saves."""
        unsaved = set(getattr(self._model, "_keys_to_ignore_on_save", None) or ())
        weights = self._model.named_parameters(remove_duplicate=False)
        return sorted({name for name, weight in weights if weight.requires_grad} & self._missing - unsaved)

    def without_a_place(self) -> list[str]:
        """The saved weights that the model did not take, less those that it says it has no use for."""
        ignored = [r"inv_freq$", *(getattr(self._model, "_keys_to_ignore_on_load_unexpected", None) or ())]
        weights = set(self._unexpected) - self._counters
        return sorted(key for key in weights if not any(re.search(pattern, key) for pattern in ignored))


def _place(value: Any) -> Any:
    """The same for tied weights, of which only one is saved."""
    address = value.data_ptr() if type(value) in (Tensor, Parameter) else 0
    return (value.device, address, value.numel()) if address else id(value)
