"""Hub names and layouts to a model's own, by the rules that upstream's `from_pretrained` uses."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from compatfix.errors import PatchError

_CORE = "transformers.core_model_loading"


def check_upstream(trainer_class: Any) -> None:
    """Raise unless upstream has the functions that the conversion calls."""
    if _CORE in sys.modules:
        needed = [(sys.modules[_CORE], name) for name in ("rename_source_key", "dot_natural_key", "WeightConverter")]
    else:
        needed = [(sys.modules["transformers.modeling_utils"].PreTrainedModel, "_get_key_renaming_mapping")]
    for owner, name in [*needed, (trainer_class, "_issue_warnings_after_load")]:
        if not hasattr(owner, name):
            raise PatchError(f"{owner.__name__} has no {name}")


class Conversion:
    """Leaves every key as it is: for a model that is not upstream's."""

    def __init__(self, model: Any, own: dict[str, Any], checkpoint: str) -> None:
        self.model, self.own, self.checkpoint = model, own, checkpoint

    def place(self, key: str, tensor: Any) -> str | None:
        """The model's name for a saved tensor, or None if it is kept for `merged`."""
        return key

    def merged(self) -> Iterator[dict[str, Any]]:
        """The tensors that are made of several saved ones, or reshaped, a group at a time."""
        return iter(())


class _Renaming(Conversion):
    """transformers 4: a table of patterns on the model's class."""

    def place(self, key: str, tensor: Any) -> str | None:
        if key in self.own:
            return key
        name = self.model._get_key_renaming_mapping([key], self.model._checkpoint_conversion_mapping)[key]
        return name if name in self.own else key


class _Transforming(Conversion):
    """transformers 5: renamings, and converters that stack, split or permute tensors."""

    def __init__(self, model: Any, own: dict[str, Any], checkpoint: str) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping

        super().__init__(model, own, checkpoint)
        self._core = sys.modules[_CORE]
        self._kept: dict[str, tuple[str, Any, str, Any]] = {}
        # Saving reverses the rules that this model was loaded with, which a key_mapping can have added to.
        rule_sets = (get_model_conversion_mapping(model), getattr(model, "_weight_conversions", None) or [])
        self._rules: list[Any] = [
            [[rule for rule in rules if isinstance(rule, kind)] for kind in self._kinds()] for rules in rule_sets
        ]

    def _kinds(self) -> tuple[type, type]:
        return self._core.WeightRenaming, self._core.WeightConverter

    @cached_property
    def _saving(self) -> dict[str, bool]:
        """The names that saving writes, each with whether it holds the model's tensor of that name, unchanged."""
        shapes = {name: tensor.to("meta") for name, tensor in self.own.items() if hasattr(tensor, "to")}
        try:
            saved = self._core.revert_weight_conversion(self.model, dict(shapes))
        except Exception:  # a conversion that needs values: the rules decide alone
            return {}
        return {name: tensor is shapes.get(name) for name, tensor in saved.items()}

    @cached_property
    def _files(self) -> dict[str, Any]:
        """The checkpoint's open files, by the names that they hold."""
        from safetensors import safe_open

        opened = [safe_open(str(file), "pt") for file in Path(self.checkpoint).glob("model*.safetensors")]
        return {name: file for file in opened for name in file.keys()}  # noqa: SIM118

    def _is_unconverted(self, key: str, tensor: Any) -> bool:
        """A few models save one tensor under another's name, or permuted under its own, so the name does not tell.

        It is not so if the files have the model's own layout, or if Trainer has converted what it read from them.
        """
        if self._saving.get(key) or key not in self._files:
            return False
        if self._files.keys() <= self.own.keys() and not self._saving.keys() <= self.own.keys():
            return False
        return bool(sys.modules["torch"].equal(self._files[key].get_tensor(key), tensor.cpu()))

    def place(self, key: str, tensor: Any) -> str | None:
        for renamings, converters in self._rules:
            # Saving never adds or strips the backbone's prefix, so a key of the model's needs neither.
            prefix = None if key in self.own else self.model.base_model_prefix
            name, pattern = self._core.rename_source_key(key, renamings, converters, prefix, self.own)
            if name not in self.own:
                continue
            if key in self.own and (name != key or pattern is not None) and not self._is_unconverted(key, tensor):
                return key
            if pattern is None:
                return str(name)
            converter = next(one for one in reversed(converters) if pattern in one.source_patterns)
            self._kept[key] = (name, converter, pattern, tensor)
            return None
        return key

    def merged(self) -> Iterator[dict[str, Any]]:
        groups: dict[str, Any] = {}
        for key in sorted(self._kept, key=self._core.dot_natural_key):  # experts are stacked in this order
            name, converter, pattern, tensor = self._kept.pop(key)
            if name not in groups:
                groups[name] = copy.deepcopy(converter)
            groups[name].add_tensor(name, key, pattern, tensor)
        while groups:
            yield self._converted(*groups.popitem())

    def _converted(self, name: str, group: Any) -> dict[str, Any]:
        result = group.convert(name, model=self.model, config=self.model.config)
        tensors = result[0] if isinstance(result, tuple) else result
        return {key: value[0] if isinstance(value, list) else value for key, value in tensors.items()}


def for_model(model: Any, own: dict[str, Any], checkpoint: str) -> Conversion:
    """The conversion for a model whose state dict is `own`."""
    if not isinstance(model, sys.modules["transformers.modeling_utils"].PreTrainedModel):
        return Conversion(model, own, checkpoint)
    return (_Transforming if _CORE in sys.modules else _Renaming)(model, own, checkpoint)
