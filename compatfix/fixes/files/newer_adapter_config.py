"""Before 0.14, PEFT fails on a key of adapter_config.json that it does not know. Later it ignores one, set or not."""

from __future__ import annotations

import dataclasses
import sys

from compatfix.core import gate
from compatfix.core.calls import ABSENT, RAISES, Call, Edit
from compatfix.core.fix import Fix, source
from compatfix.core.versions import Span
from compatfix.errors import NewerFormatError

_ID = "newer-adapter-config"


def _drop_newer_keys(call: Call) -> Edit | None:
    from compatfix.files.formats import adapters

    config = call.result
    cls = sys.modules["peft"].mapping.PEFT_TYPE_TO_CONFIG_MAPPING.get(config.get("peft_type"))
    known = {field.name for field in dataclasses.fields(cls)} if cls else config.keys()
    unknown = [key for key in config if key not in known]
    for key in unknown:
        if since := adapters.requirement(config, key):
            raise NewerFormatError(
                f"{adapters.FILE} sets {key} to {config[key]}, which this PEFT would ignore. Install peft>={since}."
            )
    # Any other is left to PEFT, which names it.
    unset = [(config, key, ABSENT) for key in unknown if adapters.is_known(key) or config[key] in (None, False)]
    return Edit(RAISES, assign=unset) if unset else None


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
    hooks=(gate.after("peft.config:PeftConfigMixin.from_json_file", _drop_newer_keys),),
    only_if="you load an adapter that a newer PEFT has saved",
)
