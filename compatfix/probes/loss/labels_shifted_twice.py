"""Each model's own loss against the cross-entropy of the logits that predict its labels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import transformers as hf
from torch.nn.functional import cross_entropy

from compatfix.probes import Finding
from compatfix.probes.kit import data
from compatfix.probes.kit.models import IMAGE, LAYERS, TEXT, build

_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1, "vocab_size": data.WORDS}
_DECODER = {**_IDS, "d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16}
Case = tuple[Any, dict[str, Any]]  # a config, and the inputs other than the labels


def _vision_encoder_decoder(labels: Any) -> Case:
    config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        hf.ViTConfig(**IMAGE), hf.TrOCRConfig(**_DECODER)
    )
    config.decoder_start_token_id, config.pad_token_id = 1, 0
    return config, {"pixel_values": torch.randn(2, 3, 8, 8)}


def _git(labels: Any) -> Case:
    config = hf.GitConfig(vision_config=IMAGE, **LAYERS, vocab_size=data.WORDS, bos_token_id=1, eos_token_id=2)
    return config, {"input_ids": labels, "attention_mask": labels > 0, "pixel_values": torch.randn(2, 3, 8, 8)}


def _moshi(labels: Any) -> Case:
    return hf.MoshiConfig(**TEXT, ffn_dim=16), {"input_ids": labels}


def _moonshine(labels: Any) -> Case:
    depth = {
        f"{side}_num_{part}": n
        for side in ("encoder", "decoder")
        for part, n in (("hidden_layers", 1), ("attention_heads", 2))
    }
    config = hf.MoonshineConfig(hidden_size=16, intermediate_size=16, partial_rotary_factor=0.5, **depth, **_IDS)
    return config, {"input_values": torch.randn(2, 2000)}


def _moonshine_streaming(labels: Any) -> Case:
    encoder = {**LAYERS, "num_key_value_heads": 2, "sliding_windows": [[16, 4]]}
    config = hf.MoonshineStreamingConfig(encoder_config=encoder, **LAYERS, num_key_value_heads=2, **_IDS)
    return config, {"input_values": torch.randn(2, 1600)}


def _florence2(labels: Any) -> Case:
    text = {**_DECODER, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16, "model_type": "bart"}
    vision = {
        "depths": [1] * 4,
        "embed_dim": [8] * 4,
        "num_heads": [1] * 4,
        "num_groups": [1] * 4,
        "projection_dim": 16,
    }
    config = hf.Florence2Config(text_config=text, vision_config=vision, image_token_id=3)
    return config, {"input_ids": labels, "decoder_input_ids": labels.roll(1, 1)}


def _cohere_asr(labels: Any) -> Case:
    encoder = {**LAYERS, "model_type": "parakeet_encoder", "num_mel_bins": 16, "subsampling_conv_channels": 4}
    config = hf.CohereAsrConfig(encoder_config=encoder, **LAYERS, num_key_value_heads=2, **_IDS)
    return config, {"input_features": torch.randn(2, 32, 16)}


def _pp_formulanet(labels: Any) -> Case:
    widths = ("output_channels", "post_conv_in_channels", "post_conv_mid_channels", "post_conv_out_channels")
    vision = {**dict.fromkeys((*widths, "hidden_size", "mlp_dim", "decoder_hidden_size"), 16), "image_size": 64}
    vision.update(num_hidden_layers=1, num_attention_heads=2)
    config = hf.PPFormulaNetConfig(text_config=_DECODER, vision_config=vision)
    return config, {"pixel_values": torch.randn(2, 3, 64, 64), "decoder_input_ids": labels.roll(1, 1)}


CASES: dict[str, Callable[[Any], Case]] = {
    "VisionEncoderDecoderModel": _vision_encoder_decoder,
    "GitForCausalLM": _git,
    "MoonshineForConditionalGeneration": _moonshine,
    "MoonshineStreamingForConditionalGeneration": _moonshine_streaming,
    "Florence2ForConditionalGeneration": _florence2,
    "CohereAsrForConditionalGeneration": _cohere_asr,
    "PPFormulaNetForConditionalGeneration": _pp_formulanet,
    "MoshiForCausalLM": _moshi,
}


def scores_the_wrong_token(name: str) -> bool:
    """Whether the model's loss differs from the right one."""
    labels = data.collate(data.tokens(2))["labels"]
    config, inputs = CASES[name](labels)
    outputs = build(name, config).eval()(**inputs, labels=labels)
    logits = outputs.logits[:, -data.WIDTH :]
    if name.endswith("ForCausalLM"):
        logits, labels = logits[:, :-1], labels[:, 1:]
    return not torch.allclose(outputs.loss, cross_entropy(logits.flatten(0, 1), labels.flatten()), rtol=1e-6, atol=0)


def probe() -> Finding:
    present = [name for name in CASES if hasattr(hf, name)]
    wrong = [name for name in present if scores_the_wrong_token(name)]
    return Finding(
        bool(wrong), f"wrong token: {', '.join(wrong)}" if wrong else f"{len(present)} models predict the right token"
    )
