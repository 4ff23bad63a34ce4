"""Keywords that `from_pretrained` and `push_to_hub` have lost. The table is in `legacy/renames.py`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from compatfix.core.record import OLD_CODE, Fix, Hook
from compatfix.core.versions import Span
from compatfix.runtime.patching import Patcher

# Each module, and its class that loads something other than a model.
_LOADERS = {
    "configuration_utils": "PretrainedConfig",
    "tokenization_utils_base": "PreTrainedTokenizerBase",
    "processing_utils": "ProcessorMixin",
    "models.auto.configuration_auto": "AutoConfig",
    "models.auto.tokenization_auto": "AutoTokenizer",
    "models.auto.processing_auto": "AutoProcessor",
    "models.auto.image_processing_auto": "AutoImageProcessor",
    "models.auto.feature_extraction_auto": "AutoFeatureExtractor",
}


def _call(table: str, stock: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs:
        from compatfix.legacy import loading

        kwargs = loading.translated(table, owner if isinstance(owner, type) else type(owner), kwargs)
    return stock(owner, *args, **kwargs)


def _wrap(patcher: Patcher, cls: type, table: str) -> None:
    for method, rows in (("from_pretrained", table), ("push_to_hub", "push_to_hub")):
        if method in vars(cls):
            patcher.wrap(cls, method, partial(_call, rows))


def _patch_models(patcher: Patcher, module: Any) -> None:
    _wrap(patcher, module.PreTrainedModel, "model")


def _patch_auto_models(patcher: Patcher, module: Any) -> None:
    for name, cls in list(vars(module).items()):  # each has a copy of its parent's method
        if name.startswith("AutoModel") and isinstance(cls, type):
            _wrap(patcher, cls, "model")


def _patch_loader(patcher: Patcher, module: Any) -> None:
    _wrap(patcher, getattr(module, _LOADERS[module.__name__.partition(".")[2]]), "from_pretrained")


FIX = Fix(
    id="old-loading-arguments",
    severity="crash",
    summary="from_pretrained refuses load_in_8bit, load_in_4bit, use_auth_token and use_flash_attention_2.",
    symptom="\"LlamaForCausalLM.__init__() got an unexpected keyword argument 'load_in_8bit'\".",
    errors=["got an unexpected keyword argument load_in_8bit"],
    remedy="They are passed on as quantization_config, token and attn_implementation. Such a call also gets the dtype "
    "that it got then, unless it gives one.",
    upstream="https://github.com/huggingface/transformers/pull/41287",
    affects=({"transformers": Span("4.53.0")},),
    bites_if=[["old-code"]],
    hooks=(
        Hook("transformers.modeling_utils", _patch_models),
        Hook("transformers.models.auto.modeling_auto", _patch_auto_models),
        *(Hook(f"transformers.{module}", _patch_loader) for module in _LOADERS),
    ),
    kind=OLD_CODE,
)
