"""Trainer passes Accelerator the data loader options that accelerate 1.0 moved into `dataloader_config`."""

from __future__ import annotations

import dataclasses
import sys

from compatfix.core import gate, messages
from compatfix.core.calls import ABSENT, CONTRADICTS, RAISES, Call, Edit
from compatfix.core.fix import CLASH, Fix, Hook, issue
from compatfix.core.versions import Span, loaded_in

_MOVED = ("dispatch_batches", "even_batches", "use_seedable_sampler")


def _move_options(call: Call) -> Edit | None:
    given = call.kwargs
    # split_batches is still a parameter, but no longer has any effect.
    splits = given.get("split_batches") is True and given.get("dataloader_config") is None
    # `old-accelerate-names` lists this hook too, and begins earlier.
    if not (splits or given.keys() & _MOVED) or not loaded_in("accelerate", Span("1.0.0")):
        return None
    if splits:
        messages.say_once(
            "accelerate 1.0 ignores Accelerator(split_batches=True), so compatfix passes it in dataloader_config."
        )
    moved = {name: given[name] for name in given.keys() & {*_MOVED, "split_batches"}}
    config = given.get("dataloader_config") or sys.modules["accelerate.utils"].DataLoaderConfiguration()
    arguments = {**dict.fromkeys(moved, ABSENT), "dataloader_config": dataclasses.replace(config, **moved)}
    return Edit(CONTRADICTS if splits else RAISES, arguments=arguments)


def hook() -> Hook:
    """For each fix that needs it."""
    return gate.before("accelerate.accelerator:Accelerator.__init__", _move_options)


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
    hooks=(hook(),),
    kind=CLASH,
)
