"""Keeps an adapter's file from changing the base model under the adapters that are there already."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from compatfix.core import messages, tensors
from compatfix.core.calls import Call
from compatfix.core.patching import intercept
from compatfix.core.protocols import Module, Tensor
from compatfix.files.loading.stored import Stored
from compatfix.fixes.models.adapter_omissions import base, modules_to_save, sharing
from compatfix.fixes.models.adapter_omissions.base import ID, embeddings, inner_of, warn_of_the_base


def _to_load(model: Module, saved: dict[str, Tensor], adapter: str, is_new: bool) -> dict[str, Tensor]:
    """An adapter's file, without what would change the base under the adapters that the model already has."""
    modules_to_save.follow_configs(model)
    foreign = sharing.for_the_base(model, saved, adapter, embeddings(inner_of(model)))
    changing = {name: one for name, one in foreign.items() if sharing.differs(one.tensor, saved[name])}
    if not is_new or len(model.peft_config) == 1:
        for one in changing.values():
            base.note_overwriting(one)
        return saved
    warn_of_the_base([one.path for one in changing.values()])
    held = base.base_tensors(model, model.peft_config)
    given = {one.path for one in foreign.values()}
    if earlier := [entry.path for entry in held if base.was_overwritten(entry) and entry.path not in given]:
        messages.alarm(
            f"{ID}: an adapter that was loaded earlier has replaced the base model's {tensors.listed(earlier, 1)}, "
            "which changes this one's outputs. Load this adapter first, or alone."
        )
    return {name: one for name, one in saved.items() if name not in foreign}


def load_adapter(stock: Any, model: Module, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps `load_adapter`, PEFT's and the model's own. A name that the model has is a resume, which loads all."""
    import peft.utils

    known = set(getattr(model, "peft_config", ()))
    adapter = Call(stock, (model, *args), kwargs)["adapter_name"] or "default"

    def set_state_dict(load: Any, into: Module, saved: dict[str, Tensor], /, *args: Any, **kwargs: Any) -> Any:
        saved = _to_load(into, saved, adapter, adapter not in known) if into is model else saved
        return load(into, saved, *args, **kwargs)

    def load_pretrained(load: Any, /, **given: Any) -> Any:
        stored = Stored(given["checkpoint_files"])
        saved = given["state_dict"] or {name: stored.tensor(name) for name in stored.names}
        if len(kept := _to_load(model, saved, adapter, adapter not in known)) < len(saved):
            given.update(state_dict=kept, checkpoint_files=[])
        return load(**given)

    with ExitStack() as stack:
        if hasattr(type(model), "_move_missing_keys_from_meta_to_device"):  # transformers 5 does not call PEFT's loader
            stack.enter_context(intercept(model, "_load_pretrained_model", load_pretrained, ID))
        else:
            for module in (peft, peft.utils, peft.peft_model):
                stack.enter_context(intercept(module, "set_peft_model_state_dict", set_state_dict, ID))
        return stock(model, *args, **kwargs)
