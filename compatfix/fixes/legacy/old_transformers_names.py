"""Modules, names and members that transformers has moved or removed. The table is in `legacy/names.py`."""

from typing import Any

from compatfix.core import gate
from compatfix.core.fix import OLD_CODE, Fix, Hook
from compatfix.core.patching import Patcher
from compatfix.core.versions import Span, loaded_in
from compatfix.fixes.legacy._name_hooks import hooks
from compatfix.legacy import imports


def _patch_padding(patcher: Patcher, module: Any) -> None:
    if loaded_in("transformers", Span("4.52.0", "5.0.0")):
        from compatfix.legacy.restored.members import with_old_padding

        for method in ("encode_plus", "batch_encode_plus"):
            patcher.wrap(module.PreTrainedTokenizerBase, method, with_old_padding)
    if loaded_in("transformers", Span("5.0.0")):
        patcher.wrap(
            module.PreTrainedTokenizerBase,
            "get_special_tokens_mask",
            gate.lazy("compatfix.legacy.restored.framing:special_tokens_mask"),
        )


FIX = Fix(
    id="old-transformers-names",
    severity="crash",
    summary="transformers removed AdamW, encode_plus, from_legacy_cache and other names.",
    symptom="\"cannot import name 'AdamW' from 'transformers'\", or \"No module named 'transformers.deepspeed'\".",
    errors=["cannot import name AdamW from transformers", "No module named transformers.deepspeed"],
    remedy="compatfix redirects names that moved, and reimplements those that can behave as before. The others raise "
    "an error that says what to do.",
    upstream="https://github.com/huggingface/transformers/pull/36177",
    affects=({"transformers": Span("4.39.0")},),
    bites_if=[["old-code"]],
    hooks=(
        *hooks(
            "transformers",
            (
                "utils",
                "utils.import_utils",
                "file_utils",
                "optimization",
                "trainer",
                "trainer_utils",
                "modeling_utils",
                "pytorch_utils",
                "models.auto.modeling_auto",
                "cache_utils",
                "modeling_rope_utils",
                "tokenization_utils",
                "utils.generic",
                "generation.utils",
                "generation.logits_process",
                "training_args",
                "pipelines",
                "models.bert.tokenization_bert",
                *(f"models.{name}.modeling_{name}" for name in ("llama", "bart", "bloom", "clip", "opt")),
            ),
            members=("trainer", "tokenization_utils_base", "modeling_utils", "cache_utils", "pipelines.base"),
        ),
        Hook("transformers.tokenization_utils_base", _patch_padding),
        Hook("transformers.modeling_utils", imports.answer_for_architectures),
    ),
    kind=OLD_CODE,
)
