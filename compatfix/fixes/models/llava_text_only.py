"""For token ids without image tokens, these releases merge image features in, also where there is no image."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from compatfix.core import messages
from compatfix.core.calls import RAISES
from compatfix.core.fix import Fix, Hook, source
from compatfix.core.patching import Patcher
from compatfix.core.protocols import Module, Tensor
from compatfix.core.versions import Span

_CLASSES = {"llava": "Llava", "vipllava": "VipLlava", "llava_next": "LlavaNext"}


def _forward(
    stock: Callable[..., Any],
    model: Module,
    /,
    input_ids: Tensor = None,
    pixel_values: Tensor = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """One token with a cache may go on from an image, so it keeps upstream's path."""
    is_text = pixel_values is None and input_ids is not None and kwargs.get("inputs_embeds") is None
    if is_text and len(args) < 4 and input_ids.shape[1] > 1:
        input_ids, kwargs["inputs_embeds"] = None, model.get_input_embeddings()(input_ids)
        messages.helped(FIX.id, RAISES)
    return stock(model, input_ids, pixel_values, *args, **kwargs)


def _patch(name: str, patcher: Patcher, module: ModuleType) -> None:
    cls = getattr(module, f"{name}ForConditionalGeneration")
    patcher.wrap(cls, "forward", _forward, takes=("input_ids", "pixel_values"), traced=True)


FIX = Fix(
    id="llava-text-only",
    severity="crash",
    summary="LLaVA, ViP-LLaVA and LLaVA-NeXT crash on text without an image.",
    symptom="\"'NoneType' object has no attribute 'shape'\", in _merge_input_ids_with_image_features.",
    errors=["in _merge_input_ids_with_image_features"],
    remedy="Such text goes to the language model as it is.",
    upstream=source("transformers", "4.46.1", "models/llava/modeling_llava.py"),
    affects=({"transformers": Span("4.46.1", "4.48.0")},),
    bites_if=[["text-without-image"]],
    hooks=tuple(
        Hook(f"transformers.models.{one}.modeling_{one}", partial(_patch, name)) for one, name in _CLASSES.items()
    ),
    only_if="a batch has no image",
)
