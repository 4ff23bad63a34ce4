"""Modules, names and members that accelerate has moved or removed. The table is in `legacy/names.py`."""

from compatfix.core.fix import OLD_CODE, Fix
from compatfix.core.versions import Span
from compatfix.fixes.legacy import accelerator_loader_arguments
from compatfix.fixes.legacy._name_hooks import hooks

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
    hooks=(
        *hooks("accelerate", ("utils",), members=("utils.dataclasses", "accelerator")),
        accelerator_loader_arguments.hook(),
    ),
    kind=OLD_CODE,
)
