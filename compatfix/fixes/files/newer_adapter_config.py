"""Before 0.14, PEFT fails on a key of adapter_config.json that it does not know. Later it ignores one, set or not."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from compatfix.core.record import Fix, Hook, source
from compatfix.core.versions import Span
from compatfix.errors import NewerFormatError
from compatfix.runtime import messages
from compatfix.runtime.guard import fail_safe
from compatfix.runtime.patching import Patcher

_ID = "newer-adapter-config"


def _drop_newer_keys(config: dict[str, Any]) -> None:
    from compatfix.formats import adapters

    cls = sys.modules["peft"].mapping.PEFT_TYPE_TO_CONFIG_MAPPING.get(config.get("peft_type"))
    known = {one.name for one in dataclasses.fields(cls)} if cls else config.keys()
    for key in [key for key in config if key not in known]:
        if since := adapters.requirement(config, key):
            raise NewerFormatError(
                f"{adapters.FILE} sets {key} to {config[key]}, which this PEFT would ignore. Install peft>={since}."
            )
        if adapters.is_known(key) or config[key] in (None, False):  # any other is left to PEFT, which names it
            del config[key]
            messages.acted(_ID)


def _from_json_file(stock: Callable[..., dict[str, Any]], /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    config = stock(*args, **kwargs)
    with fail_safe(_ID):
        _drop_newer_keys(config)
    return config


def _patch(patcher: Patcher, module: ModuleType) -> None:
    patcher.wrap(module.PeftConfigMixin, "from_json_file", _from_json_file)


FIX = Fix(
    id=_ID,
    severity="lost-work",
    summary="An adapter that a newer PEFT saved does not load, or loads without one of its settings.",
    symptom='"LoraConfig.__init__() got an unexpected keyword argument". From PEFT 0.14, only a warning.',
    errors=["LoraConfig.__init__() got an unexpected keyword argument"],
    remedy="A newer key at its default is skipped. One that is set raises an error that names the release that has it.",
    upstream=source("peft", "0.13.2", "config.py"),
    affects=({"peft": Span("0.10.0", "0.22.0")},),
    bites_if=[["adapter", "saved-by-later"]],
    hooks=(Hook("peft.config", _patch),),
    only_if="you load an adapter that a newer PEFT has saved",
)
