"""Modules, names and members that PEFT has moved or removed. The table is in `legacy/names.py`."""

from compatfix.core.record import OLD_CODE, Fix
from compatfix.core.versions import Span
from compatfix.fixes.legacy.name_hooks import hooks

FIX = Fix(
    id="old-peft-names",
    severity="crash",
    summary="prepare_model_for_int8_training and other names of PEFT are gone.",
    symptom="\"cannot import name 'prepare_model_for_int8_training' from 'peft'\".",
    errors=["cannot import name prepare_model_for_int8_training"],
    remedy="A name that moved is found in its new place, and one that can keep its meaning is supplied. The others "
    "raise an error that says what to do.",
    upstream="https://github.com/huggingface/peft/issues/1583",
    affects=({"peft": Span("0.10.0")},),
    bites_if=[["old-code"]],
    hooks=hooks("peft", ("utils", "utils.other", "mapping")),
    kind=OLD_CODE,
)
