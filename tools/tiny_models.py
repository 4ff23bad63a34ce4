"""A tiny model of any architecture, for text, vision or speech, and its answer to a fixed input."""

from __future__ import annotations

import inspect
import math
from typing import Any

_WIDTHS = "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size projection_dim output_hidden_size"
_INNER = """intermediate_size d_ff ffn_dim n_inner hidden_dim d_inner encoder_ffn_dim decoder_ffn_dim
    moe_intermediate_size shared_expert_intermediate_size ffn_hidden_size dff"""
_HEADS = """num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads
    num_key_value_heads num_local_experts num_experts n_routed_experts moe_num_experts"""
_LAYERS = """num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers
    num_experts_per_tok moe_k"""
_SIZES = {
    **dict.fromkeys(f"{_WIDTHS} {_INNER}".split(), 64),
    **dict.fromkeys(_HEADS.split(), 4),
    **dict.fromkeys(_LAYERS.split(), 2),
    **dict.fromkeys(("head_dim", "d_kv", "d_head", "rotary_dim", "kv_lora_rank", "q_lora_rank"), 16),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace"), 1),
}
_MOST_WEIGHTS = 60_000_000


def shrunk(settings: dict[str, Any]) -> dict[str, Any]:
    """A config's dict with small sizes. Lists that have an entry for each layer are left to their defaults."""
    small = {
        key: shrunk(value) if isinstance(value, dict) and "model_type" in value else value
        for key, value in settings.items()
    }
    small.update({key: size for key, size in _SIZES.items() if type(settings.get(key)) is int and settings[key] > size})
    if "qk_rope_head_dim" in small:
        small["head_dim"] = small["qk_rope_head_dim"]
    return {key: value for key, value in small.items() if key not in ("layer_types", "no_rope_layers")}


def build(kind: str, settings: dict[str, Any]) -> Any:
    """With weights large enough that a change in any layer shows."""
    import torch
    import transformers

    config = transformers.CONFIG_MAPPING[kind].from_dict(settings)
    with torch.device("meta"):
        if transformers.AutoModel.from_config(config).num_parameters() > _MOST_WEIGHTS:
            raise ValueError("it is too large")
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config).float()
    for weight in model.parameters():
        if weight.ndim > 1 and weight.is_floating_point():
            weight.data.normal_(0, weight[0].numel() ** -0.5)
        else:
            weight.data.add_(torch.randn_like(weight), alpha=0.1)
    return model


def answer(model: Any) -> list[float]:
    """Some values of its first floating output."""
    import torch

    def waves(*shape: int) -> Any:
        return torch.arange(float(math.prod(shape))).mul(0.37).sin().view(shape)

    config, takes = model.config, inspect.signature(model.forward).parameters
    vision = getattr(config, "vision_config", None) or config
    side = getattr(vision, "image_size", None) or 64
    sides = side if isinstance(side, (list, tuple)) else (side, side)
    frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
    bins, positions = getattr(config, "num_mel_bins", 80), getattr(config, "max_source_positions", 8)
    makers = {
        "input_ids": lambda: torch.arange(5, 17)[None],
        "pixel_values": lambda: waves(1, *frames, getattr(vision, "num_channels", 3), *sides),
        "input_values": lambda: waves(1, 4000),
        "input_features": lambda: waves(1, bins, 2 * positions),
    }
    has_two_towers = "return_loss" in takes and "pixel_values" in takes
    inputs = {
        name: makers[name]() for name in (("input_ids", "pixel_values") if has_two_towers else [model.main_input_name])
    }
    if "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = torch.arange(5, 9)[None]
    torch.manual_seed(0)
    with torch.no_grad():
        outputs = model.eval()(**inputs)
    first = next(part for part in outputs.values() if torch.is_tensor(part) and part.is_floating_point()).flatten()
    return [float(value) for value in first[:: len(first) // 200 | 1]]


def agree(first: list[float] | None, second: list[float] | None) -> bool:
    """Within the noise of float32."""
    if first is None or second is None or len(first) != len(second):
        return False
    return math.dist(first, second) <= 1e-3 * math.hypot(*first)
