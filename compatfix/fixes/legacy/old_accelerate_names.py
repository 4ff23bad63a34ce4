"""Modules, names and members that accelerate has moved or removed. The table is in `legacy/names.py`."""

from compatfix.core.record import OLD_CODE, Fix
from compatfix.core.versions import Span
from compatfix.fixes.legacy.accelerator_loader_arguments import FIX as LOADER
from compatfix.fixes.legacy.name_hooks import hooks

FIX = Fix(
    id="old-accelerate-names",
    severity="crash",
    summary="DistributedType.TPU, Accelerator(dispatch_batches=) and other names of accelerate are gone.",
    symptom="\"AttributeError: TPU\", or \"'Accelerator' object has no attribute 'use_fp16'\".",
    errors=["AttributeError: TPU", "object has no attribute use_fp16"],
    remedy="A name that moved is found in its new place, and one that can keep its meaning is supplied. The others "
    "raise an error that says what to do.",
    upstream="https://github.com/huggingface/accelerate/pull/3098",
    affects=({"accelerate": Span("0.28.0")},),
    bites_if=[["old-code"]],
    hooks=(*hooks("accelerate", ("utils",), members=("utils.dataclasses", "accelerator")), *LOADER.hooks),
    kind=OLD_CODE,
)
