"""Helpers for masks and rotary embeddings that upstream kept, and that no longer take what they took."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from compatfix.core import functions, messages
from compatfix.core.calls import RAISES
from compatfix.core.patching import Patcher, Shadow
from compatfix.legacy.models import evidence, first_use

_ID = "old-model-helpers"
_MASKS = ("create_causal_mask", "create_sliding_window_causal_mask", "create_chunked_causal_mask")


def _mask(refused: tuple[str, ...], stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The positions now follow from the length of the cache."""
    if "input_embeds" in refused and "input_embeds" in kwargs:
        kwargs["inputs_embeds"] = kwargs.pop("input_embeds")
    if "cache_position" in refused:
        kwargs.pop("cache_position", None)
        if len(args) > 3 and hasattr(args[3], "shape"):
            args = args[:3] + args[4:]
    return stock(*args, **kwargs)


def install_masks(patcher: Patcher, masking: Any) -> None:
    """For the keywords of 4.53 to 5.1."""
    for name in _MASKS:
        taken = functions.parameters(getattr(masking, name))
        if refused := tuple(one for one in ("input_embeds", "cache_position") if one not in taken):
            patcher.wrap(masking, name, partial(_mask, refused), traced=True)


class _WithDefault(dict[str, Any]):
    """Upstream's table of rotary types. It must not list "default": upstream would prefer that to a model's own."""

    def __init__(self, table: dict[str, Any]) -> None:
        super().__init__(table)
        self.table = table

    def __missing__(self, kind: str) -> Any:
        from compatfix.legacy.restored.layers import default_rope

        messages.helped(_ID, RAISES)
        return default_rope if kind == "default" and kind not in self.table else self.table[kind]

    def __setitem__(self, kind: str, function: Any) -> None:
        self.table[kind] = function  # which the modules that were imported before `apply()` hold
        super().__setitem__(kind, function)


def install_rope_table(patcher: Patcher, rope: Any) -> None:
    """For `ROPE_INIT_FUNCTIONS["default"]`."""
    if "default" not in rope.ROPE_INIT_FUNCTIONS:
        patcher.set(rope, "ROPE_INIT_FUNCTIONS", _WithDefault(rope.ROPE_INIT_FUNCTIONS))


def _init_weights(stock: Callable[..., None], model: Any, module: Any) -> None:
    """Upstream fills a rotary embedding's buffers with a method that older copies of that class do not have."""
    method = "compute_default_rope_parameters"
    if "original_inv_freq" not in {*vars(module), *module._buffers} or hasattr(module, method):
        return stock(model, module)
    from compatfix.legacy.restored.layers import default_rope

    messages.helped(_ID, RAISES)
    with Shadow(module, method, default_rope):
        return stock(model, module)


def install_on_models(patcher: Patcher, modeling: Any) -> None:
    """The base class initializes rotary embeddings from 5.0."""
    first_use.on_first_use(patcher, modeling.PreTrainedModel, partial(_rename_flags, patcher))
    if hasattr(modeling, "ROPE_INIT_FUNCTIONS"):
        patcher.wrap(modeling.PreTrainedModel, "_init_weights", _init_weights, takes=("module",))


def _rename_flags(patcher: Patcher, cls: Any) -> None:
    """Upstream reads `_supports_flash_attn` from 4.54."""
    old, new = "_supports_flash_attn_2", "_supports_flash_attn"
    if evidence.owner(cls, old) and getattr(cls, old) and hasattr(cls, new) and not evidence.owner(cls, new):
        patcher.set(cls, new, True)


def _rotary(stock: Callable[..., None], module: Any, /, *args: Any, **kwargs: Any) -> None:
    """LlamaRotaryEmbedding took its sizes until 4.48, and a device until 5.19."""
    if args and isinstance(args[0], int) or "dim" in kwargs:
        given = dict(zip(("dim", "max_position_embeddings", "base", "device"), args), **kwargs)
        config, device = _config_for(**given), given.get("device")
    elif not functions.takes(stock, "device") and (len(args) == 2 or "device" in kwargs):
        config, device = args[0] if args else kwargs["config"], args[1] if len(args) == 2 else kwargs["device"]
    else:
        return stock(module, *args, **kwargs)
    messages.helped(_ID, RAISES)
    stock(module, config=config)
    module.to(device=device)


def _config_for(dim: int, max_position_embeddings: int = 2048, base: float = 10000.0, device: Any = None) -> Any:
    from transformers import LlamaConfig

    sizes = {"hidden_size": dim, "num_attention_heads": 1, "max_position_embeddings": max_position_embeddings}
    return LlamaConfig(**sizes, rope_theta=float(base))


def install_llama(patcher: Patcher, llama: Any) -> None:
    """Research code builds its attention from Llama's parts."""
    patcher.wrap(llama.LlamaRotaryEmbedding, "__init__", _rotary, takes=("config",))
