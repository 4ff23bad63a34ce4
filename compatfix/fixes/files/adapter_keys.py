"""PEFT loads an adapter's file with `strict=False`, so keys that fit nothing are dropped without an error."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from compatfix.core import gate, messages
from compatfix.core.calls import Call
from compatfix.core.fix import Fix, Hook
from compatfix.core.patching import Patcher, intercept
from compatfix.core.protocols import Module, Tensor
from compatfix.core.state import process
from compatfix.core.versions import Span
from compatfix.errors import NotRestoredError
from compatfix.files import saving
from compatfix.files.loading import keys, renames
from compatfix.files.loading.stored import Stored

_ID = "adapter-keys"
Tensors = dict[str, Tensor]


def _renamed(model: Module, tensors: Tensors, adapter: str) -> Tensors | None:
    """The tensors under the names that this adapter expects; None if none needs another. Raises if none fits."""
    expected = sys.modules["peft"].get_peft_model_state_dict(model, adapter_name=adapter, save_embedding_layers=False)
    prefixes = {
        prefix for module in model.modules() if isinstance(prefix := getattr(type(module), "base_model_prefix", 0), str)
    }
    places = keys.fit(keys.shapes(tensors), keys.shapes(expected), [*prefixes, adapter, "default"])
    if "renamed-modules" in process.applied and "transformers.modeling_utils" in sys.modules:
        places |= renames.places(tensors, expected, renames.scopes(model))
    if expected and not places and expected.keys().isdisjoint(tensors):
        holds = f"It has {next(iter(tensors))}" if tensors else "It is empty"
        raise NotRestoredError(
            f"no tensor in the adapter's file fits this model, which would stay the base model. {holds}, and the model "
            f"expects {next(iter(expected))}. To go on without the adapter's weights, exclude the fix {_ID!r}."
        )
    moved = {name: place for name, place in places.items() if name not in expected and place not in tensors}
    if not moved:
        return None
    name, place = next(iter(moved.items()))
    messages.acted(
        _ID, f"{len(moved)} of the adapter's keys matched no parameter, such as {name}", f"it is loaded as {place}"
    )
    return {moved.get(name, name): tensor for name, tensor in tensors.items()}


def _set_state_dict(
    stock: Callable[..., Any],
    /,
    model: Module,
    peft_model_state_dict: Tensors,
    adapter_name: str = "default",
    *args: Any,
    **kwargs: Any,
) -> Any:
    """PEFT goes first, so an adapter that fits costs nothing."""
    tensors, result, error, renamed = peft_model_state_dict, None, None, None
    try:
        result = stock(model, dict(tensors), adapter_name, *args, **kwargs)
    except KeyError as missing:  # for a key of `modules_to_save`, or of a prompt
        error = missing
    if error or not tensors or getattr(result, "unexpected_keys", None):
        renamed = _renamed(model, tensors, adapter_name)
    if renamed is None and error:
        raise error
    return result if renamed is None else stock(model, renamed, adapter_name, *args, **kwargs)


def _called_directly(
    stock: Callable[..., Any], /, model: Module, peft_model_state_dict: Tensors, *args: Any, **kwargs: Any
) -> Any:
    """This caller gets the unexpected keys, and may act on them. So a state dict that fits nothing is no error."""
    try:
        return _set_state_dict(stock, model, peft_model_state_dict, *args, **kwargs)
    except NotRestoredError:
        pass
    messages.alarm(f"{_ID}: no tensor that set_peft_model_state_dict was given fits the adapter, so it is unchanged.")
    return stock(model, peft_model_state_dict, *args, **kwargs)


def _load_adapter(stock: Callable[..., Any], model: Module, /, *args: Any, **kwargs: Any) -> Any:
    """The model's own method. In transformers 4 it calls PEFT's function, and in 5 the loader of whole models."""
    import peft.utils

    adapter = Call(stock, (model, *args), kwargs)["adapter_name"] or "default"

    def load_pretrained(load: Callable[..., Any], /, **given: Any) -> Any:
        result = load(**given)
        report = result[0] if isinstance(result, tuple) else result
        stored = Stored(given["checkpoint_files"])
        if report.unexpected_keys or not (stored.names or given["state_dict"]):
            tensors = given["state_dict"] or {name: stored.tensor(name) for name in stored.names}
            plain = {name.removeprefix("base_model.model."): tensor for name, tensor in tensors.items()}
            if renamed := _renamed(model, plain, adapter):
                left = peft.utils.set_peft_model_state_dict(model, renamed, adapter)
                report.unexpected_keys, report.missing_keys = set(left.unexpected_keys), set(left.missing_keys)
        return result

    with ExitStack() as stack:
        if hasattr(model, "_move_missing_keys_from_meta_to_device"):
            stack.enter_context(intercept(model, "_load_pretrained_model", load_pretrained, _ID))
        else:
            for module in (peft, peft.utils):
                stack.enter_context(intercept(module, "set_peft_model_state_dict", _set_state_dict, _ID))
        return stock(model, *args, **kwargs)


def _restore_names(save: saving.Save) -> None:
    """PEFT looks for the adapter's name in each key, so it saves nothing of a state dict that it filtered before."""
    model, given = save.saved, save.kwargs.get("state_dict")
    if given is None and "state_dict" in vars(model):  # the idiom of LoRA scripts of 2023
        given = save.kwargs["state_dict"] = model.state_dict()
    if given and len(model.peft_config) == 1 and not any(f".{model.active_adapter}" in name for name in given):
        own = keys.shapes(
            {name: one for name, one in type(model).state_dict(model).items() if "original_module" not in name}
        )
        places = keys.fit(keys.shapes(given), own, [model.active_adapter, "modules_to_save"])
        if any(f".{model.active_adapter}" in place for place in places.values()):
            save.kwargs["state_dict"] = {places.get(name, name): one for name, one in given.items()}
            messages.acted(
                _ID, "the adapter's file would have been empty, as its state dict was filtered twice", "it is whole"
            )


def _patch_package(patcher: Patcher, peft: ModuleType) -> None:
    for module in (peft, peft.utils):
        patcher.wrap(module, "set_peft_model_state_dict", _called_directly, takes=("model", "peft_model_state_dict"))


FIX = Fix(
    id=_ID,
    severity="lost-work",
    summary="An adapter whose keys do not match the model loads as the base model.",
    symptom='At most the warning "Found missing adapter keys". The fine-tune seems to have done nothing.',
    errors=["Found missing adapter keys"],
    remedy="Keys that match the model in exactly one way are loaded. If none matches, an error names a saved and an "
    "expected key.",
    upstream="https://github.com/huggingface/peft/issues/868",
    affects=({"transformers": Span("4.38.0"), "peft": Span("0.10.0")},),
    bites_if=[["adapter", "other-keys"]],
    hooks=(
        Hook("peft", _patch_package),
        gate.around("peft.peft_model:set_peft_model_state_dict", _set_state_dict, takes=("adapter_name",)),
        gate.around(
            "transformers.modeling_utils:PreTrainedModel.load_adapter",
            _load_adapter,
            when=("transformers.modeling_utils:PreTrainedModel.load_adapter",),
        ),
        *saving.BEFORE.add(_restore_names, saving.ADAPTER),
    ),
    only_if="the adapter was trained with or without the head, wrapped twice or compiled, and the model that loads it "
    "is not",
)
