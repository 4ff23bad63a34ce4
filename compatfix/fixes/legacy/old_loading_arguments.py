"""Keywords that `from_pretrained` and `push_to_hub` have lost. The table is in `legacy/renames.py`."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from compatfix import loading
from compatfix.core.record import OLD_CODE, Fix, Hook
from compatfix.core.versions import Span
from compatfix.runtime.patching import Patcher

_ID = "old-loading-arguments"
_MODELS = (loading.MODEL, loading.AUTO_MODEL)
_OTHERS = (loading.CONFIG, loading.TOKENIZER, loading.PROCESSOR, loading.AUTO_CONFIG, loading.AUTO_TOKENIZER)


def _translated(table: str, cls: type, keywords: dict[str, Any]) -> dict[str, Any]:
    if not keywords:
        return keywords
    from compatfix.legacy.loading import translated

    return translated(table, cls, keywords)


def _translate(load: loading.Load) -> None:
    load.kwargs = _translated("model" if load.kind in _MODELS else "from_pretrained", load.cls, load.kwargs)


def _push(stock: Callable[..., Any], pushed: object, /, *args: Any, **kwargs: Any) -> Any:
    return stock(pushed, *args, **_translated("push_to_hub", type(pushed), kwargs))


def _pushing(kind: Hook, class_name: str) -> Hook:
    def patch(patcher: Patcher, module: ModuleType) -> None:
        if "push_to_hub" in vars(getattr(module, class_name)):
            patcher.wrap(getattr(module, class_name), "push_to_hub", _push)

    return Hook(kind.module, patch)


FIX = Fix(
    id=_ID,
    severity="crash",
    summary="from_pretrained rejects load_in_8bit, load_in_4bit, use_auth_token and use_flash_attention_2.",
    symptom="\"LlamaForCausalLM.__init__() got an unexpected keyword argument 'load_in_8bit'\".",
    errors=["got an unexpected keyword argument load_in_8bit"],
    remedy="compatfix passes them as quantization_config, token and attn_implementation. Such a call also gets the "
    "default dtype of transformers 4, unless it sets one.",
    upstream="https://github.com/huggingface/transformers/pull/41287",
    affects=({"transformers": Span("4.53.0")},),
    bites_if=[["old-code"]],
    hooks=(
        *loading.BEFORE.add(_ID, _translate, *_MODELS, *_OTHERS, *loading.AUTO_PROCESSORS),
        _pushing(loading.MODEL, "PreTrainedModel"),
        _pushing(loading.CONFIG, "PretrainedConfig"),
        _pushing(loading.TOKENIZER, "PreTrainedTokenizerBase"),
        _pushing(loading.PROCESSOR, "ProcessorMixin"),
    ),
    kind=OLD_CODE,
)
