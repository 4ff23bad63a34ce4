"""Modules, names and members that accelerate has moved or removed. The table is in `legacy/names.py`."""

from compatfix.core.record import OLD_CODE, Fix
from compatfix.core.versions import Span
from compatfix.fixes.legacy.accelerator_loader_arguments import FIX as LOADER
from compatfix.fixes.legacy.name_hooks import hooks

FIX = Fix(
    id="old-accelerate-names",
    severity="crash",
    summary="accelerate removed DistributedType.TPU, Accelerator(dispatch_batches=) and other names.",
    symptom="\"AttributeError: TPU\", or \"'Accelerator' object has no attribute 'use_fp16'\".",
    errors=["AttributeError: TPU", "object has no attribute use_fp16"],
    remedy="compatfix redirects names that moved, and reimplements those that can behave as before. The others raise "
    "an error that says what to do.",
    upstream="https://github.com/huggingface/accelerate/pull/3098",
    affects=({"accelerate": Span("0.28.0")},),
    bites_if=[["old-code"]],
    hooks=(*hooks("accelerate", ("utils",), members=("utils.dataclasses", "accelerator")), *LOADER.hooks),
    kind=OLD_CODE,
)
