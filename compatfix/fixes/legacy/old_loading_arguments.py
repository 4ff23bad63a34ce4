"""Keywords that `from_pretrained`, `push_to_hub` and `add_special_tokens` have lost: see `legacy/renames.py`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from compatfix.core import gate, guard, messages
from compatfix.core.calls import RAISES, Call, Edit, keywords_instead
from compatfix.core.fix import OLD_CODE, Fix, Hook
from compatfix.core.versions import Span
from compatfix.files import loading

_ID = "old-loading-arguments"
_MODELS = (loading.MODEL, loading.AUTO_MODEL)
_OTHERS = (loading.CONFIG, loading.TOKENIZER, loading.PROCESSOR, loading.AUTO_CONFIG, loading.AUTO_TOKENIZER)


def _translate(table: str, call: Call) -> Edit | None:
    if not call.kwargs:
        return None
    from compatfix.legacy.loading import translated

    cls = call.instance if isinstance(call.instance, type) else type(call.instance)
    return keywords_instead(call, translated(table, cls, call.kwargs))


def _feature_extractor(stock: Callable[..., Any], cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """transformers 4 also gave one for images, which was the image processor under another name."""
    try:
        return stock(cls, *args, **kwargs)
    except ValueError as error:
        if "Unrecognized feature extractor" not in str(error):
            raise
        with suppress(ValueError):
            from transformers import AutoImageProcessor

            with guard.users_code():
                processor = AutoImageProcessor.from_pretrained(*args, **{"use_fast": False, **kwargs})
            messages.helped(_ID, RAISES)
            return processor
        raise


def _pushing(kind: Hook, class_name: str) -> Hook:
    return gate.before(f"{kind.module}:{class_name}.push_to_hub", partial(_translate, "push_to_hub"))


FIX = Fix(
    id=_ID,
    severity="crash",
    summary="from_pretrained rejects load_in_8bit, load_in_4bit, use_auth_token and use_flash_attention_2.",
    symptom="\"LlamaForCausalLM.__init__() got an unexpected keyword argument 'load_in_8bit'\".",
    errors=[
        "Unrecognized feature extractor in",
        "got an unexpected keyword argument load_in_8bit",
        "argument replace_additional_special_tokens",
    ],
    remedy="compatfix passes them as quantization_config, token and attn_implementation. Such a call also gets the "
    "default dtype of transformers 4, unless it sets one.",
    upstream="https://github.com/huggingface/transformers/pull/41287",
    affects=({"transformers": Span("4.53.0")},),
    bites_if=[["old-code"]],
    hooks=(
        *loading.BEFORE.add(partial(_translate, "model"), *_MODELS),
        *loading.BEFORE.add(partial(_translate, "from_pretrained"), *_OTHERS, *loading.AUTO_PROCESSORS),
        gate.around(
            "transformers.models.auto.feature_extraction_auto:AutoFeatureExtractor.from_pretrained", _feature_extractor
        ),
        _pushing(loading.MODEL, "PreTrainedModel"),
        _pushing(loading.CONFIG, "PretrainedConfig"),
        _pushing(loading.TOKENIZER, "PreTrainedTokenizerBase"),
        _pushing(loading.PROCESSOR, "ProcessorMixin"),
        gate.before(
            f"{loading.TOKENIZER.module}:PreTrainedTokenizerBase.add_special_tokens",
            partial(_translate, "add_special_tokens"),
        ),
    ),
    kind=OLD_CODE,
)
