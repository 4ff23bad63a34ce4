"""The defaults and results that have changed while the call still works. Only `migrate` acts on these."""

from __future__ import annotations

from typing import NamedTuple


class Default(NamedTuple):
    """Before `since`, a keyword of these `classes` that was left out meant `old`. One of `unless` also decides it."""

    classes: tuple[str, ...]
    keyword: str
    old: object
    since: str
    package: str = "trl"
    unless: tuple[str, ...] = ()


_TRL = tuple(f"{method}Config" for method in ("SFT", "DPO", "GRPO", "KTO", "Reward", "ORPO", "CPO"))
_ALL = ("TrainingArguments", "Seq2SeqTrainingArguments", *_TRL)
_SFT, _DPO, _GRPO, _KTO, _REWARD = ((name,) for name in _TRL[:5])
# Oldest first for each keyword.
DEFAULTS = (
    Default(_ALL, "optim", "adamw_torch", "4.54.0", "transformers", ("adafactor",)),
    Default(_ALL, "report_to", "all", "5.0.0", "transformers"),
    Default(_TRL, "logging_steps", 500, "0.19.0"),
    Default(_TRL, "bf16", False, "0.19.0", unless=("fp16",)),
    Default(_TRL, "gradient_checkpointing", False, "0.22.0", unless=("activation_checkpointing",)),
    Default(_SFT + _DPO, "learning_rate", 5e-5, "0.12.0"),
    Default(_KTO, "learning_rate", 5e-5, "0.11.0"),
    Default(_KTO, "learning_rate", 5e-7, "0.12.0"),
    Default(_REWARD, "learning_rate", 5e-5, "0.24.0"),
    Default(_DPO, "truncation_mode", "keep_end", "0.29.0"),
    Default(_GRPO, "per_device_train_batch_size", 1, "0.15.0"),
    Default(_GRPO, "gradient_accumulation_steps", 8, "0.15.0"),
    Default(_GRPO, "temperature", 0.9, "0.18.0"),
    Default(_GRPO, "top_k", 50, "0.18.0"),
    Default(_GRPO, "beta", 0.04, "0.19.0"),
    Default(_GRPO, "loss_type", "bnpo", "0.22.0"),
    Default(_GRPO, "max_completion_length", 256, "1.10.0"),
    Default(_GRPO, "use_bias_correction_kl", False, "1.10.0"),
)

# The first releases of transformers with each of the other changes.
CHECKPOINTS_DTYPE = {"from_pretrained": "5.0.0", "from_config": "4.49.0", "pipeline": "4.53.0"}
CHAT_GIVES_A_DICT = FEATURES_ARE_AN_OUTPUT = BATCH_DECODE_IS_DECODE = ROPE_MOVED = "5.0.0"
LENGTH_IS_OF_NEW_TOKENS, PIPELINES_SAMPLE, NO_MAPS_UNDER_SDPA, LAYERS_GIVE_A_TENSOR = (
    "4.47.0",
    "4.52.0",
    "4.53.0",
    "4.54.0",
)
FAST_IMAGE_PROCESSORS = ALL_SCORES_IGNORED = FEATURE_EXTRACTORS_ARE_FOR_AUDIO = "5.0.0"
PILLOW_HAS_ITS_OWN_CLASSES = "5.4.0"
PIPELINES_HEED_MAX_LENGTH = "5.20.0"  # again, as before PIPELINES_SAMPLE
REMOVED_TASKS = {
    **dict.fromkeys(("summarization", "translation", "text2text-generation", "image-to-text"), "5.0.0"),
    **dict.fromkeys(("question-answering", "visual-question-answering", "image-to-image"), "5.3.0"),
}
# The classes whose `get_image_features` and the like now hold the old tensor as `pooler_output`.
DUAL_ENCODERS = tuple(
    f"{name}Model"
    for name in ("CLIP", "Siglip", "Siglip2", "ChineseCLIP", "AltCLIP", "CLIPSeg", "Blip", "OwlViT", "Owlv2")
)
# Where TRL's trainers prepare text otherwise, so that no keyword brings the old examples back.
PREPARATION = {
    "SFTTrainer": ("0.16.0", "it appends an eos token, and packs otherwise"),
    "DPOTrainer": ("0.29.0", "it truncates prompt and answer together"),
}
