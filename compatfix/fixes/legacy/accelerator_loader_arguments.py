"""Trainer passes Accelerator the data loader options that accelerate 1.0 moved into `dataloader_config`."""

from __future__ import annotations

import dataclasses
from typing import Any

from compatfix.core.record import CLASH, Fix, Hook, issue
from compatfix.core.versions import Span, loaded_in
from compatfix.runtime import messages
from compatfix.runtime.patching import Patcher

_MOVED = ("dispatch_batches", "even_batches", "use_seedable_sampler")


def _patch(patcher: Patcher, module: Any) -> None:
    def init(stock: Any, /, *args: Any, **kwargs: Any) -> None:
        # split_batches is still a parameter, but no longer has any effect.
        splits = kwargs.get("split_batches") is True and kwargs.get("dataloader_config") is None
        if splits:
            messages.say_once(
                "accelerate 1.0 ignores Accelerator(split_batches=True), so compatfix passes it in dataloader_config."
            )
        if splits or any(name in kwargs for name in _MOVED):
            moved = {name: kwargs.pop(name) for name in (*_MOVED, "split_batches") if name in kwargs}
            config = kwargs.get("dataloader_config") or module.DataLoaderConfiguration()
            kwargs["dataloader_config"] = dataclasses.replace(config, **moved)
        stock(*args, **kwargs)

    if loaded_in("accelerate", Span("1.0.0")):  # `old-accelerate-names` lists this hook, and begins earlier
        patcher.wrap(module.Accelerator, "__init__", init, takes=("dataloader_config",))


FIX = Fix(
    id="accelerator-loader-arguments",
    severity="crash",
    summary="Creating a Trainer crashes in Accelerator().",
    symptom="\"Accelerator.__init__() got an unexpected keyword argument 'dispatch_batches'\".",
    errors=["got an unexpected keyword argument dispatch_batches"],
    remedy="compatfix passes the data loader options in a DataLoaderConfiguration.",
    upstream=issue(34699),
    affects=({"transformers": Span(fixed="4.40.0"), "accelerate": Span("1.0.0")},),
    bites_if=[["always"]],
    hooks=(Hook("accelerate.accelerator", _patch),),
    kind=CLASH,
)
