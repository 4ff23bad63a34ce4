"""Modules, names and members that TRL has moved or removed. The table is in `legacy/names.py`."""

from compatfix.core.record import OLD_CODE, Fix
from compatfix.core.versions import Span
from compatfix.fixes.legacy.name_hooks import hooks

FIX = Fix(
    id="old-trl-names",
    severity="crash",
    summary="DataCollatorForCompletionOnlyLM, setup_chat_format, ORPOTrainer and other names of TRL are gone.",
    symptom="\"cannot import name 'DataCollatorForCompletionOnlyLM' from 'trl'\", or "
    "\"No module named 'trl.commands'\".",
    errors=["cannot import name DataCollatorForCompletionOnlyLM", "No module named trl.commands"],
    remedy="A name that moved is found in its new place, and one that can keep its meaning is supplied. The others "
    "raise an error that says what to do.",
    upstream="https://github.com/huggingface/trl/issues/3827",
    affects=({"trl": Span("0.9.2")},),
    bites_if=[["old-code"]],
    hooks=hooks("trl", ("trainer.utils", "models.utils", "import_utils", "core", "commands.cli_utils")),
    kind=OLD_CODE,
)
