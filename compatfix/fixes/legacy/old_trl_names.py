"""Modules, names and members that TRL has moved or removed. The table is in `legacy/names.py`."""

from compatfix.core.fix import OLD_CODE, Fix
from compatfix.core.versions import Span
from compatfix.fixes.legacy._name_hooks import hooks

FIX = Fix(
    id="old-trl-names",
    severity="crash",
    summary="TRL removed DataCollatorForCompletionOnlyLM, setup_chat_format, ORPOTrainer and other names.",
    symptom="\"cannot import name 'DataCollatorForCompletionOnlyLM' from 'trl'\", or "
    "\"No module named 'trl.commands'\".",
    errors=["cannot import name DataCollatorForCompletionOnlyLM", "No module named trl.commands"],
    remedy="compatfix redirects names that moved, and reimplements those that can behave as before. The others raise "
    "an error that says what to do.",
    upstream="https://github.com/huggingface/trl/issues/3827",
    affects=({"trl": Span("0.9.2")},),
    bites_if=[["old-code"]],
    hooks=hooks("trl", ("trainer.utils", "models.utils", "import_utils", "core", "commands.cli_utils")),
    kind=OLD_CODE,
)
