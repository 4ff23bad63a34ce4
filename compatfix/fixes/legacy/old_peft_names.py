"""Modules, names and members that PEFT has moved or removed. The table is in `legacy/names.py`."""

from compatfix.core.fix import OLD_CODE, Fix
from compatfix.core.versions import Span
from compatfix.fixes.legacy._name_hooks import hooks

FIX = Fix(
    id="old-peft-names",
    severity="crash",
    summary="PEFT removed prepare_model_for_int8_training and other names.",
    symptom="\"cannot import name 'prepare_model_for_int8_training' from 'peft'\".",
    errors=["cannot import name prepare_model_for_int8_training"],
    remedy="compatfix redirects names that moved, and reimplements those that can behave as before. The others raise "
    "an error that says what to do.",
    upstream="https://github.com/huggingface/peft/issues/1583",
    affects=({"peft": Span("0.10.0")},),
    bites_if=[["old-code"]],
    hooks=hooks("peft", ("utils", "utils.other", "mapping")),
    kind=OLD_CODE,
)
