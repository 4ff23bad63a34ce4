"""TRL asks transformers whether a package is installed. From 5.3 the answer is a pair, which is always true."""

from __future__ import annotations

from typing import Any

from compatfix.core import messages
from compatfix.core.calls import RAISES
from compatfix.core.fix import CLASH, Fix, Hook, source
from compatfix.core.patching import Patcher
from compatfix.core.versions import Span


def _is_available(stock: Any, name: str, /, return_version: bool = False) -> Any:
    answer = stock(name, return_version=return_version)
    return answer if return_version or not isinstance(answer, tuple) else answer[0]


def _patch(patcher: Patcher, module: Any) -> None:
    patcher.wrap(module, "_is_package_available", _is_available, takes=("return_version",))
    for name, answer in list(vars(module).items()):  # those that it asked for while it was imported
        if name.endswith("_available") and isinstance(answer, tuple):
            patcher.set(module, name, answer[0])
            messages.helped(FIX.id, RAISES)


FIX = Fix(
    id="trl-optional-packages",
    severity="crash",
    summary="TRL treats every optional package as installed, so most of its trainers cannot be imported.",
    symptom="\"Failed to import trl.trainer.dpo_trainer\" with \"No module named 'mergekit'\", or 'llm_blender', "
    "'weave' or 'vllm'.",
    errors=[
        "Failed to import trl.trainer.dpo_trainer",
        "No module named mergekit",
        "No module named llm_blender",
        "No module named weave",
    ],
    remedy="TRL's check for a package returns the bool that TRL expects.",
    upstream=source("transformers", "5.3.0", "utils/import_utils.py"),
    affects=({"trl": Span("0.11.0", "0.29.0"), "transformers": Span("5.3.0")},),
    bites_if=[["always"]],
    hooks=(Hook("trl.import_utils", _patch),),
    kind=CLASH,
)
