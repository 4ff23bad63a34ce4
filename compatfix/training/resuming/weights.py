"""Changes which tensors Trainer's own loading puts where. Trainer still finds, checks and reads the files."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from compatfix.core import functions, messages
from compatfix.core.calls import Call
from compatfix.core.patching import intercept
from compatfix.core.protocols import Module, Trainer
from compatfix.core.tensors import listed
from compatfix.core.versions import Span, loaded_in
from compatfix.errors import NotRestoredError
from compatfix.training.resuming import ADAPTERS, WEIGHTS


@contextmanager
def converting(trainer: Trainer, folder: str, method: str) -> Iterator[None]:
    """Convert what Trainer's `method` passes to `load_state_dict`, and check that the trainable tensors got a value."""
    from compatfix.files.loading.converting_loader import Loader

    loader = Loader(trainer.model, folder)

    def after_load(issue_warnings: Callable[[object], None], result: object) -> None:
        issue_warnings(loader.finish() if loader.used else result)
        if loader.converted:
            messages.acted(WEIGHTS)
        if loader.used and (lost := loader.trainable_but_missing()):
            _report(lost, loader.without_a_place(), own_method(trainer, method, "_save_checkpoint"))

    with (
        intercept(trainer.model, "load_state_dict", loader.load),
        intercept(trainer, "_issue_warnings_after_load", after_load),
    ):
        yield


def own_method(trainer: Trainer, *names: str) -> str | None:
    """One of these methods, or one that saves the model, if it is the user's own. It may leave tensors out."""
    methods: list[tuple[object, str]] = [(trainer, name) for name in (*names, "_save", "save_model")]
    for owner, name in [*methods, (trainer.model, "save_pretrained")]:
        function = functions.innermost(getattr(type(owner), name, None))
        if function and functions.package_of(function) not in ("transformers", "trl", "peft"):
            return f"{type(owner).__name__}.{name}"
    return None


def _report(lost: list[str], unplaced: list[str], own: str | None) -> None:
    message = f"the checkpoint has no value for these trainable tensors: {listed(lost, 10)}."
    if own:
        messages.say_once(f"{message} This is assumed to be intended, since you override {own}.")
    elif unplaced:
        raise NotRestoredError(
            f"{message} These saved tensors match no parameter: {listed(unplaced, 10)}. To go on without them, "
            f"exclude the fix {WEIGHTS!r}."
        )
    else:
        messages.say_once(f"{message} They were never saved, and keep the values that they have now.")


def load_adapters(call: Call, trainer: Trainer, folders: dict[str, str]) -> None:
    """Have each adapter come from its own folder. Those that Trainer leaves out are loaded when the call ends."""
    if call["resume_from_checkpoint"] and loaded_in("transformers", Span(fixed="4.41.0")):  # it refuses only subfolders
        given = call["resume_from_checkpoint"]
        call["resume_from_checkpoint"] = folders.get(trainer.model.active_adapters[0], given)
    call.enter(_all_adapters(trainer.model, folders))


@contextmanager
def _all_adapters(model: Module, folders: dict[str, str]) -> Iterator[None]:
    active, loaded = list(model.active_adapters), set()
    trained = [weight for weight in model.parameters() if weight.requires_grad]

    def load_adapter(
        stock: Callable[..., object], /, model_id: str, adapter_name: str, *args: Any, **kwargs: Any
    ) -> object:
        loaded.add(adapter_name)
        own = folders.get(adapter_name, model_id)
        if os.path.normpath(own) != os.path.normpath(model_id):
            messages.acted(ADAPTERS, f"the adapter {adapter_name!r} would have got another's weights", "it has its own")
        return stock(own, adapter_name, *args, **kwargs)

    with intercept(model, "load_adapter", load_adapter):
        yield
    for name in sorted(folders.keys() - loaded):
        model.load_adapter(folders[name], name, is_trainable=model.training)
        if name in active or any(f".{name}." in key and one.requires_grad for key, one in model.named_parameters()):
            messages.acted(ADAPTERS, f"Trainer did not load the adapter {name!r}", "it is loaded now")
    if list(model.active_adapters) != active:
        model.base_model.set_adapter(active)
        messages.acted(ADAPTERS)
    for weight in trained:
        weight.requires_grad_(True)
