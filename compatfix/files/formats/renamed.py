"""The table of settings that saved files spell differently from one release to another.

The writer, the reader, `repair` and doctor all use it. `python -m tools.renamed_settings` checks it on real releases.
"""

from __future__ import annotations

from typing import NamedTuple


class Renamed(NamedTuple):
    """A key of config.json. `new` is its path from release `since` on, and `old` its name before that.

    Without `old`, an earlier release takes `default`. The row holds for the model types in `only`, or else for those
    that have no row of their own for `new`. An `old` key that `lingers` stays on a config that transformers 5 loads,
    where it would go stale. It is saved only if an earlier release needs it.
    """

    new: tuple[str, ...]
    old: str
    default: object = None
    only: tuple[str, ...] = ()
    since: str = "5.0.0"
    lingers: bool = False


ROPE = "rope_parameters"
_THETA, _SHARE = (ROPE, "rope_theta"), (ROPE, "partial_rotary_factor")
_GLOBAL, _LOCAL = ((ROPE, kind, "rope_theta") for kind in ("full_attention", "sliding_attention"))
_NEOX, _GEMMA3, _MODERNBERT = (
    ("gpt_neox", "gpt_neox_japanese"),
    ("gemma3_text", "gemma3n_text"),
    ("modernbert", "modernbert-decoder"),
)
_THETAS = {
    100.0: "dinov3_vit",
    25e3: "fuyu persimmon",
    1e5: "falcon_h1 helium kyutai_speech_to_text",
    15e4: "gpt_oss",
    5e5: "evolla bitnet blt blt_global_transformer blt_local_decoder blt_local_encoder csm csm_depth_decoder_model "
    "ernie4_5 ernie4_5_moe flex_olmo llama4_text mllama_text_model",
    1e6: "emu3_text_model lfm2 minimax mixtral phimoe qwen2_5_omni_talker qwen2_5_omni_text qwen2_5_vl_text "
    "qwen2_vl qwen2_5_vl qwen2_vl_text qwen3_omni_moe_text",
    2e6: "smollm3",
    5e6: "qwen3_vl_moe_text qwen3_vl_text",
    1e7: "longcat_flash",
    12e6: "apertus",
}
_SHARES = {
    0.25: "qwen3_next stablelm",
    0.5: "bamba glm4v_moe_text fuyu glm glm4 glm4_moe nemotron persimmon phi recurrent_gemma",
    0.9: "moonshine",
    4.0: "efficientloftr",
}

CONFIG = (
    Renamed(("dtype",), "torch_dtype", since="4.56.0"),
    Renamed(_THETA, "rope_theta", 1e4),
    *(Renamed(_THETA, "rope_theta", default, tuple(types.split())) for default, types in _THETAS.items()),
    Renamed(_THETA, "rotary_emb_base", 1e4, _NEOX),
    Renamed(_THETA, "rope_theta", None, _NEOX, lingers=True),  # which their rotary embedding reads
    Renamed(_THETA, "memory_attention_rope_theta", 1e4, ("sam2_video", "edgetam_video")),
    Renamed(_SHARE, "partial_rotary_factor", 1.0),
    *(Renamed(_SHARE, "partial_rotary_factor", default, tuple(types.split())) for default, types in _SHARES.items()),
    Renamed(_SHARE, "partial_rotary_factor", 1.0, ("phi3", "phi4_multimodal"), lingers=True),
    Renamed(_SHARE, "rotary_pct", 0.25, _NEOX[:1]),
    Renamed(_SHARE, "rotary_pct", 1.0, _NEOX[1:]),
    Renamed(_GLOBAL, "rope_theta", 1e6, _GEMMA3),
    Renamed(_LOCAL, "rope_local_base_freq", 1e4, _GEMMA3),
    Renamed(_GLOBAL, "global_rope_theta", 16e4, _MODERNBERT),
    Renamed(_LOCAL, "local_rope_theta", 1e4, _MODERNBERT[:1]),
    Renamed(_LOCAL, "local_rope_theta", 16e4, _MODERNBERT[1:]),
    Renamed(_GLOBAL, "rope_theta", 1e4, ("olmo3",)),
    Renamed(_LOCAL, "rope_theta", 1e4, ("olmo3",)),
    Renamed(
        ("num_local_experts",), "num_experts", 128, ("qwen3_moe", "qwen3_omni_moe_talker_text", "qwen3_omni_moe_text")
    ),
    Renamed(("num_local_experts",), "num_experts", 60, ("qwen3_vl_moe_text",)),
    Renamed(("_sliding_window_pattern",), "sliding_window_pattern", 6, _GEMMA3[:1], "4.53.0", lingers=True),
    Renamed(("vision_feature_layer",), "vision_feature_layers", [-2, -5, -8, -11, 6], ("vipllava",)),
    Renamed(("qv_bias",), "qkv_bias", True, ("videomae",)),
    *(
        Renamed((f"{end}_token_id",), f"{end}_index", at, ("xlm", "flaubert"))
        for at, end in enumerate(("bos", "eos", "pad"))
    ),
)

# The rest of `rope_parameters` was `rope_scaling`.
NOT_SCALING = ("rope_theta", "partial_rotary_factor")
ROPE_BY_LAYER = (*_GEMMA3, *_MODERNBERT, "olmo3")  # the types whose settings by kind of layer had older keys
NEEDS_SCALING = ("mllama_text_model",)  # even at its default
THREE_SCALING_KEYS = ("phi3", "phi4_multimodal")  # these refuse any but "type" and the two lists of factors
SCALES_EVERY_LAYER = _MODERNBERT  # where other types scale only their layers with full attention
EVERY_NTH_LAYER = dict.fromkeys(_MODERNBERT, ("global_attn_every_n_layers", 3))  # `layer_types` was this number
LAYER_NAMES = {
    "granitemoehybrid": ("layer_types", {"linear_attention": "mamba", "full_attention": "attention"}),
    **dict.fromkeys(("zamba", "zamba2"), ("layers_block_type", {"linear_attention": "mamba"})),
}
FLAT_TEXT = dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), "4.52.0")  # until then, `text_config` was the top level
# Up to 4.57, `tie_word_embeddings` also decided whether these scale the decoder's output.
TYING_SCALES = ("t5", "mt5", "umt5", "longt5", "pop2piano")

# Tokenizer classes, without the ending "Fast". transformers 5 no longer writes these files for them.
_BPE = "GPT2 Roberta Bart Whisper Qwen2 CodeGen CLIP Longformer LED Blenderbot Deberta Mvp LayoutLMv3 MarkupLM"
_WORDPIECE = "Bert DistilBert Electra MPNet MobileBert Funnel LayoutLM LayoutLMv2 ConvBert SqueezeBert RoFormer"
VOCABULARY_FILES = {
    **dict.fromkeys(_BPE.split(), ("vocab.json", "merges.txt")),
    **dict.fromkeys(_WORDPIECE.split(), ("vocab.txt",)),
}
# In transformers 4 these make their post-processor from `add_bos_token` and `add_eos_token`. The former's default:
ADDS_BOS = {"Llama": True, "CodeLlama": True, "Gemma": True, "Cohere": True, "GPTNeoX": False}
PADS_LEFT = ("Llama", "CodeLlama", "Gemma", "Cohere")  # those of them that do so by default
# Given any `add_prefix_space`, in transformers 4 these ask for their SentencePiece model.
NEEDS_SLOW_FOR_PREFIX = {"Llama": "tokenizer.model", "T5": "spiece.model"}
IGNORES_PREFIX = ("T5",)  # in transformers 5

# The parts of a processor, which from 4.56 can lie inside processor_config.json.
PROCESSOR_PARTS = {
    "image_processor": "preprocessor_config.json",
    "feature_extractor": "preprocessor_config.json",
    "video_processor": "video_preprocessor_config.json",
}

# Keys of adapter_config.json, by the PEFT release that added them, with the value that asks for nothing.
ADAPTER_KEYS: dict[str, dict[str, object]] = {
    "0.14.0": {"exclude_modules": None, "eva_config": None, "lora_bias": False, "rank_dropout_scale": False},
    "0.15.0": {"trainable_token_indices": None, "corda_config": None},
    "0.16.0": {"use_qalora": False, "qalora_group_size": 16},
    "0.17.0": {"target_parameters": None},
    "0.18.0": {"alora_invocation_tokens": None, "arrow_config": None, "ensure_weight_tying": False},
    "0.19.0": {"lora_ga_config": None, "use_bdlora": None, "init_weights": None},
    "0.20.0": {"velora_config": None, "monteclora_config": None},
    "0.21.0": {"kasa_config": None},
    "0.22.0": {"astra_config": None},
}
# These only record how an adapter was made, or which step was best. A release that lacks them loads the same.
ADAPTER_RECORDS = ("peft_version", "eva_config")
STATE_RECORDS = ("best_global_step",)
