"""The attention masks of models from before `masking_utils`. An additive mask is 0 where a token may attend."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from compatfix.core.protocols import Module, Tensor


def _additive(allowed: Tensor, dtype: Any) -> Tensor:
    return (1.0 - allowed.to(dtype)) * torch.finfo(dtype).min


def _future(queries: int, past: int, device: Any) -> Tensor:
    return torch.ones(queries, past + queries, dtype=torch.bool, device=device).triu(past + 1)


def _with_heads(mask: Tensor) -> Tensor:
    if mask.dim() not in (2, 3):
        raise ValueError(f"an attention mask must have 2 or 3 dimensions, but has the shape {tuple(mask.shape)}")
    return mask[:, None] if mask.dim() == 3 else mask[:, None, None]


def invert_attention_mask(self: Module, encoder_attention_mask: Tensor) -> Tensor:
    """The additive mask for cross-attention."""
    return _additive(_with_heads(encoder_attention_mask), self.dtype)


def _for_decoder(input_shape: Sequence[int], attention_mask: Tensor, device: Any = None) -> Tensor:
    queries = input_shape[1]
    future = _future(queries, attention_mask.shape[1] - queries, device or attention_mask.device)
    return _with_heads(attention_mask) * ~future


create_extended_attention_mask_for_decoder = staticmethod(_for_decoder)


def get_extended_attention_mask(
    self: Module, attention_mask: Tensor, input_shape: Sequence[int], device: Any = None, dtype: Any = None
) -> Tensor:
    """The additive mask for self-attention, which is causal in a decoder."""
    if isinstance(device, torch.dtype):  # 5.x had no device in the third place
        device, dtype = None, device
    is_causal = attention_mask.dim() == 2 and getattr(self.config, "is_decoder", False)
    allowed = _for_decoder(input_shape, attention_mask, device) if is_causal else _with_heads(attention_mask)
    return _additive(allowed, dtype or self.dtype)


def _convert_head_mask_to_5d(self: Module, head_mask: Tensor, num_hidden_layers: int) -> Tensor:
    if head_mask.dim() == 1:
        head_mask = head_mask.expand(num_hidden_layers, -1)
    if head_mask.dim() == 2:
        head_mask = head_mask[:, None, :, None, None]
    if head_mask.dim() != 5:
        raise ValueError(f"a head mask must have 1, 2 or 5 dimensions, but has the shape {tuple(head_mask.shape)}")
    return head_mask.to(self.dtype)


def get_head_mask(self: Module, head_mask: Tensor, num_hidden_layers: int, is_attention_chunked: bool = False) -> Any:
    """One factor for each layer and head, or None for each layer."""
    if head_mask is None:
        return [None] * num_hidden_layers
    head_mask = _convert_head_mask_to_5d(self, head_mask, num_hidden_layers)
    return head_mask[..., None] if is_attention_chunked else head_mask


def _make_causal_mask(
    input_ids_shape: Sequence[int], dtype: Any, device: Any, past_key_values_length: int = 0
) -> Tensor:
    return _additive(~bloom_causal(input_ids_shape, device, past_key_values_length), dtype)


def _expand_mask(mask: Tensor, dtype: Any, tgt_len: int | None = None) -> Tensor:
    return _additive(~bloom_expanded(mask == 1, tgt_len), dtype)


def bloom_causal(input_ids_shape: Sequence[int], device: Any, past_key_values_length: int) -> Tensor:
    """BLOOM's masks were true where a token may not attend."""
    return _future(input_ids_shape[1], past_key_values_length, device).expand(input_ids_shape[0], 1, -1, -1)


def bloom_expanded(mask: Tensor, tgt_length: int | None) -> Tensor:
    """True at the padding."""
    return ~_with_heads(mask).bool().expand(-1, 1, mask.shape[1] if tgt_length is None else tgt_length, -1)
