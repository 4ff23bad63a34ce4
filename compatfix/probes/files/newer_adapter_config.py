"""Load adapter configs with a key of PEFT 0.22, at its default and set."""

from __future__ import annotations

import dataclasses
import json
import tempfile
from pathlib import Path

import peft

from compatfix.probes import Finding, crash

_KEY = "astra_config"


def probe() -> Finding:
    def load(value: object) -> None:
        saved = {"peft_type": "LORA", "r": 2, "target_modules": ["q_proj"], _KEY: value}
        (folder := Path(tempfile.mkdtemp())).joinpath("adapter_config.json").write_text(json.dumps(saved))
        peft.PeftConfig.from_pretrained(str(folder))

    if error := crash(lambda: load(None), "unexpected keyword argument"):
        return Finding(True, error)
    if _KEY in {field.name for field in dataclasses.fields(peft.LoraConfig)}:
        return Finding(False, f"this release has {_KEY}")
    refusal = crash(lambda: load({"rank": 1}), "peft>=0.22")
    return Finding(not refusal, refusal or f"the adapter loads without its {_KEY}")
