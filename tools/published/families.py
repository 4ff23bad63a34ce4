"""The model families that are compared: where each is published, the release of its time, and a tiny configuration."""

from __future__ import annotations

from typing import Any, NamedTuple

VOCABULARY = 64
DECODER, ENCODER, SEQ2SEQ, VISION, SPEECH = "decoder", "encoder", "encoder-decoder", "vision-language", "speech"


class Family(NamedTuple):
    """`name` is also the folder that holds the files of `source`, which is "repository commit folder".

    `model`, `config` and `tokenizer` are "module.Class". `features` has the shapes of the inputs that are not tokens.
    """

    name: str
    kind: str
    source: str
    release: str
    model: str
    settings: dict[str, Any]
    config: str = ""  # where the model's `config_class` is not the one to make
    tokenizer: str = ""
    features: dict[str, tuple[int, ...]] | None = None


_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_BERT = {**_SIZES, **_TOKENS, "vocab_size": VOCABULARY}
_LLAMA = {**_BERT, "max_position_embeddings": 64}
_GROUPED = {**_LLAMA, "num_key_value_heads": 2}
_GPT = {**_TOKENS, "vocab_size": VOCABULARY, "n_embd": 64, "n_layer": 2, "n_head": 8, "n_positions": 64}
_CODEGEN = {**_GPT, "n_ctx": 64, "rotary_dim": 4}
_LAYERS = {"layers": 2, "ffn_dim": 64, "attention_heads": 4}
_HALVES = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in _LAYERS.items()}
_BART = {**_HALVES, **_TOKENS, "vocab_size": VOCABULARY, "d_model": 32, "decoder_start_token_id": 1}
_QWEN = {**_LLAMA, "kv_channels": 8, "seq_length": 64, "fp32": True, "use_flash_attn": False}
_DEEPSEEK = {
    **_LLAMA,
    **{"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 16, "v_head_dim": 8, "topk_method": "greedy"},
    **{"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "moe_intermediate_size": 16, "first_k_dense_replace": 1},
    **{"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
}
_YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 16, "mscale": 0.7, "mscale_all_dim": 0.7}
_LONG = {"type": "su", "short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [1.0, 2.0, 3.0, 4.0]}
_VIT = {**_SIZES, "image_size": 16, "patch_size": 8}
_DAVIT = {
    **{"model_type": "davit", "drop_path_rate": 0.0, "enable_checkpoint": False, "window_size": 2},
    **{"patch_size": [3, 3], "patch_stride": [2, 2], "patch_padding": [1, 1], "patch_prenorm": [False, True]},
    **{"dim_embed": [8, 16], "num_heads": [2, 2], "num_groups": [2, 2], "depths": [1, 1], "projection_dim": 32},
    "image_pos_embed": {"type": "learned_abs_2d", "max_pos_embeddings": 8},
    "visual_temporal_embedding": {"type": "COSINE", "max_temporal_embeddings": 4},
    "image_feature_source": ["spatial_avg_pool", "temporal_avg_pool"],
}
_INTERNVL = "OpenGVLab/InternVL 2410d1d"
_CODET5P = {**_CODEGEN, "model_type": "codet5p_module"}

FAMILIES = (
    Family(
        "baichuan2",
        DECODER,
        "jrd77/Baichuan2-13B-Chat d022d72 .",
        "4.33.3",
        "modeling_baichuan.BaichuanForCausalLM",
        {**_BERT, "model_max_length": 64},
        tokenizer="tokenization_baichuan.BaichuanTokenizer",
    ),
    Family(
        "chatglm3",
        DECODER,
        "czk1997/chatglm3-copy 456aa87 .",
        "4.40.2",
        "modeling_chatglm.ChatGLMForConditionalGeneration",
        {
            **_TOKENS,
            **{"num_layers": 2, "padded_vocab_size": VOCABULARY, "hidden_size": 32, "ffn_hidden_size": 64},
            **{"kv_channels": 8, "num_attention_heads": 4, "seq_length": 64, "original_rope": True, "use_cache": True},
            **{"multi_query_attention": True, "multi_query_group_num": 2, "tie_word_embeddings": False},
            "torch_dtype": "float32",
        },
        tokenizer="tokenization_chatglm.ChatGLMTokenizer",
    ),
    Family(
        "codegen",
        DECODER,
        "salesforce/CodeGen 6f09e49 codegen1/jaxformer/hf/codegen",
        "4.33.3",
        "modeling_codegen.CodeGenForCausalLM",
        _CODEGEN,
    ),
    Family(
        "deepseekv2",
        DECODER,
        "dawson-chen/mla-fuse 2c7b2c7 .",
        "4.40.2",
        "modeling_deepseek.DeepseekV2ForCausalLM",
        {**_DEEPSEEK, "rope_scaling": _YARN},
    ),
    Family(
        "falcon",
        DECODER,
        "Decentralised-AI/falcon-40b 6e61c89 .",
        "4.33.3",
        "modelling_RW.RWForCausalLM",
        {**_TOKENS, "vocab_size": VOCABULARY, "hidden_size": 256, "n_layer": 2, "n_head": 4, "n_head_kv": 2}
        | {"parallel_attn": True, "bias": False},
    ),
    Family(
        "internlm2",
        DECODER,
        f"{_INTERNVL} internvl_chat/internvl/model/internlm2",
        "4.40.2",
        "modeling_internlm2.InternLM2ForCausalLM",
        {**_GROUPED, "rope_scaling": {"type": "dynamic", "factor": 2.0}, "attn_implementation": "eager"},
        tokenizer="tokenization_internlm2.InternLM2Tokenizer",
    ),
    Family(
        "llada",
        DECODER,
        "chunsanHong/UPO 0891fbd .",
        "4.45.2",
        "modeling_llada.LLaDAModelLM",
        {
            **_TOKENS,
            **{"d_model": 32, "n_heads": 4, "n_layers": 2, "mlp_hidden_size": 64, "block_type": "llama", "rope": True},
            **{"vocab_size": VOCABULARY, "embedding_size": VOCABULARY, "max_sequence_length": 64},
            **{"activation_type": "silu", "layer_norm_type": "rms", "weight_tying": False},
        },
    ),
    Family(
        "minicpm",
        DECODER,
        "wxthu/nas_tuner fa57d0c .",
        "4.45.2",
        "modeling_minicpm.MiniCPMForCausalLM",
        {**_GROUPED, "use_cache": False},
    ),
    Family(
        "minimind",
        DECODER,
        "jingyaogong/minimind a62faf3 model",
        "4.48.0",
        "model_minimind.MiniMindForCausalLM",
        _GROUPED,
    ),
    Family(
        "moss",
        DECODER,
        "OpenMOSS/MOSS f7c3309 models",
        "4.33.3",
        "modeling_moss.MossForCausalLM",
        {**_CODEGEN, "wbits": 32},
    ),
    Family(
        "mpt",
        DECODER,
        f"{_INTERNVL} internvl_chat_llava/llava/model/language_model/mpt",
        "4.33.3",
        "modeling_mpt.MPTForCausalLM",
        {**_TOKENS, "vocab_size": VOCABULARY, "d_model": 32, "n_heads": 4, "n_layers": 2, "max_seq_len": 64}
        | {"attn_config": {"attn_impl": "torch", "alibi": True}, "use_cache": True},
    ),
    Family(
        "phi3",
        DECODER,
        f"{_INTERNVL} internvl_chat/internvl/model/phi3",
        "4.40.2",
        "modeling_phi3.Phi3ForCausalLM",
        {**_LLAMA, "original_max_position_embeddings": 16, "rope_scaling": _LONG},
    ),
    Family(
        "qwen",
        DECODER,
        "x1ngzai/Qwen-7B-Chat 2c935f7 .",
        "4.33.3",
        "modeling_qwen.QWenLMHeadModel",
        _QWEN,
        tokenizer="tokenization_qwen.QWenTokenizer",
    ),
    Family(
        "stablelm",
        DECODER,
        "Zumwaltboi68/stable-code-3b 7c4583d .",
        "4.40.2",
        "modeling_stablelm_epoch.StableLMEpochForCausalLM",
        {**_GROUPED, "rope_pct": 0.5},
    ),
    Family(
        "dnabert2",
        ENCODER,
        "jaaxk/DNABERT-M ca591e9 .",
        "4.33.3",
        "bert_layers.BertForMaskedLM",
        {**_BERT, "alibi_starting_size": 16},
    ),
    Family(
        "nomic",
        ENCODER,
        "nomic-ai/contrastors 613ddfd src/contrastors/models/huggingface",
        "4.40.2",
        "modeling_hf_nomic_bert.NomicBertForPreTraining",
        {**_GPT, "n_inner": 64, "rotary_emb_fraction": 1.0, "activation_function": "swiglu"},
    ),
    Family(
        "codet5p",
        SEQ2SEQ,
        "FoobarProtocol/dw-about-it 3df92a1 .",
        "4.33.3",
        "modeling_codet5p.CodeT5pEncoderDecoderModel",
        {**_TOKENS, "decoder_start_token_id": 1, "encoder": _CODET5P}
        | {"decoder": {**_CODET5P, "is_decoder": True, "add_cross_attention": True}},
    ),
    Family(
        "indictrans",
        SEQ2SEQ,
        "AI4Bharat/IndicTrans2 4f08e39 huggingface_interface",
        "4.40.2",
        "modeling_indictrans.IndicTransForConditionalGeneration",
        {**_BART, "encoder_embed_dim": 32, "decoder_embed_dim": 32, "max_source_positions": 64}
        | {"encoder_vocab_size": VOCABULARY, "decoder_vocab_size": VOCABULARY, "max_target_positions": 64},
    ),
    Family(
        "blip",
        VISION,
        "salesforce/BLIP 056a169 models",
        "4.33.3",
        "med.BertLMHeadModel",
        {**_LLAMA, "encoder_width": 16, "add_cross_attention": True},
        features={"encoder_hidden_states": (3, 16)},
    ),
    Family(
        "deepseek_vl2",
        VISION,
        "deepseek-ai/DeepSeek-VL2 ef9f91e deepseek_vl2/models",
        "4.40.2",
        "modeling_deepseek.DeepseekV2ForCausalLM",
        {**_DEEPSEEK, "use_mla": False},
    ),
    Family(
        "florence2",
        VISION,
        "kijai/ComfyUI-Florence2 00b6338 .",
        "4.45.2",
        "modeling_florence2.Florence2ForConditionalGeneration",
        {**_TOKENS, "vocab_size": VOCABULARY, "projection_dim": 32, "is_encoder_decoder": True}
        | {"text_config": {**_BART, "max_position_embeddings": 64}, "vision_config": _DAVIT},
        features={"pixel_values": (3, 16, 16)},
    ),
    Family(
        "minigpt4",
        VISION,
        "Vision-CAIR/MiniGPT-4 d94738a minigpt4/models",
        "4.33.3",
        "modeling_llama.LlamaForCausalLM",
        _LLAMA,
    ),
    Family(
        "moondream",
        VISION,
        "vikhyat/moondream eda1ef0^ moondream/hf",
        "4.45.2",
        "modeling_phi.PhiForCausalLM",
        _LLAMA,
    ),
    Family(
        "mplug_owl",
        VISION,
        "X-PLUG/mPLUG-Owl 0f3068f mPLUG-Owl/mplug_owl",
        "4.33.3",
        "modeling_mplug_owl.MplugOwlVisionModel",
        _VIT,
        config="configuration_mplug_owl.MplugOwlVisionConfig",
        features={"pixel_values": (3, 16, 16)},
    ),
    Family(
        "qwen_audio",
        SPEECH,
        "QwenLM/Qwen-Audio b50fb95 .",
        "4.33.3",
        "modeling_qwen.QWenLMHeadModel",
        _QWEN
        | {
            "audio": {"n_mels": 8, "n_ctx": 8, "n_state": 16, "n_head": 2, "n_layer": 1, "output_dim": 32}
            | {"audio_start_id": VOCABULARY}
        },
    ),
    Family(
        "whisper_vq",
        SPEECH,
        "THUDM/GLM-4-Voice eb00ce9 speech_tokenizer",
        "4.44.2",
        "modeling_whisper.WhisperVQForConditionalGeneration",
        {**_BART, "num_mel_bins": 8, "max_source_positions": 3, "max_target_positions": 64}
        | {"begin_suppress_tokens": None},
        features={"input_features": (8, 6)},
    ),
)
BY_NAME = {family.name: family for family in FAMILIES}
