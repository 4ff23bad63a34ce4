"""The keywords that TRL's configs and trainers have lost, and the defaults that have changed since."""

from __future__ import annotations

from functools import partial
from typing import Any

from compatfix.legacy.renames import ANY, Removed

_row = partial(Removed, package="trl")
_CUT = "shorten the prompts in the dataset, or rely on max_length"
_LIGER = _row("use_liger_loss", "0.28.0", bool, False, "use_liger_kernel")
_PADDING = partial(_row, "padding_value", type=int, harmless=ANY)
_LABEL_PADDING = partial(_row, "label_pad_token_id", type=int, default=-100, harmless=ANY)
_OLD_PPO = (
    'PPOTrainer was rewritten, and has no step(). Install "trl==0.11.4", the last release with the old one, or use '
    "GRPOTrainer or RLOOTrainer"
)


def _kept(name: str, since: str, kind: type, default: Any = None) -> Removed:
    """It stays on the config, where the shim of the trainer reads it."""
    return _row(name, since, kind, default, harmless=ANY, advice="compatfix applies it when the data is prepared")


# By the name of the class. Subclasses have their parents' rows.
CONFIGS: dict[str, tuple[Removed, ...]] = {
    "SFTConfig": (
        _row("max_seq_length", "0.20.0", int, new="max_length"),
        _row("use_liger", "0.18.0", bool, False, "use_liger_kernel"),
        _kept("dataset_batch_size", "0.18.0", int, 1000),
        _kept("num_of_sequences", "0.18.0", int, 1024),
        _kept("chars_per_token", "0.18.0", float, 3.6),
    ),
    "DPOConfig": (
        _row("max_target_length", "0.14.0", int, harmless=ANY),
        _row("is_encoder_decoder", "0.15.0", bool, harmless=ANY),
        _PADDING("0.26.0"),
        _LIGER,
        _kept("max_prompt_length", "0.29.0", int, 512),
        _kept("max_completion_length", "0.29.0", int),
        _LABEL_PADDING("0.29.0"),
        _row("generate_during_eval", "0.29.0", bool, False, harmless=ANY, advice="LogCompletionsCallback replaces it"),
        _row("force_use_ref_model", "0.29.0", bool, False, harmless=ANY),
        _row("reference_free", "0.29.0", bool, False, advice="use CPOTrainer"),
        _row("rpo_alpha", "0.29.0", float, advice='give loss_type=["sigmoid", "sft"] and loss_weights=[1, alpha]'),
        _row("model_adapter_name", "0.29.0", str, advice='name the adapters "default" and "ref"'),
        _row("ref_adapter_name", "0.29.0", str, advice='name the adapters "default" and "ref"'),
        _row("ref_model_init_kwargs", "0.29.0", dict, advice="load the reference model yourself"),
    ),
    "ORPOConfig": (
        _kept("max_prompt_length", "0.28.0", int, 128),
        _LABEL_PADDING("0.28.0"),
        _kept("truncation_mode", "1.0.0", str, "keep_end"),
    ),
    "KTOConfig": (
        _row("max_prompt_length", "0.27.0", int, advice=_CUT),
        _row("max_completion_length", "0.27.0", int, harmless=ANY),
        _row("truncation_mode", "0.27.0", str, "keep_end", advice=_CUT),
        _LIGER,
    ),
    "GRPOConfig": (_row("max_prompt_length", "0.28.0", int, advice="shorten the prompts in the dataset"), _LIGER),
    "PPOConfig": tuple(
        _row(name, "0.12.0", object, advice=_OLD_PPO)
        for name in ("model_name", "log_with", "steps", "ppo_epochs", "init_kl_coef", "adap_kl_ctrl", "target_kl")
    ),
    "ModelConfig": (
        _row("torch_dtype", "0.27.0", str, new="dtype"),
        _row(
            "trust_remote_code", "1.7.0", bool, False, harmless=ANY, advice="compatfix keeps it for your script to read"
        ),
    ),
}
CONFIGS["CPOConfig"] = CONFIGS["ORPOConfig"]

# A config that is given one of these keywords is older than today's defaults, and gets those of its time.
_OF_2024 = {"bf16": False, "gradient_checkpointing": False, "logging_steps": 500, "packing_strategy": "wrapped"}
EARLIER_DEFAULTS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(
        ("evaluation_strategy", "max_seq_length", "max_target_length", "num_of_sequences", "dataset_batch_size"),
        _OF_2024,
    ),
    "max_prompt_length": {"truncation_mode": "keep_end"},
}


def _to_config(names: str, since: str = "0.13.0") -> tuple[Removed, ...]:
    return tuple(_row(name, since, object, new=f"args.{name}") for name in names.split())


def _tokenizer(since: str) -> Removed:
    return _row("tokenizer", since, object, new="processing_class")


def _model_init(since: str) -> Removed:
    return _row("model_init", since, object, advice="pass the model itself")


# A successor "args.name" is that field of the config, or what the config's own row makes of it.
TRAINERS: dict[str, tuple[Removed, ...]] = {
    "SFTTrainer": (
        _tokenizer("0.16.0"),
        *_to_config("dataset_text_field packing eval_packing max_seq_length neftune_noise_alpha model_init_kwargs"),
        *_to_config("dataset_kwargs dataset_num_proc dataset_batch_size num_of_sequences chars_per_token"),
        _row("infinite", "0.13.0", bool, harmless=ANY),
        _model_init("0.15.0"),
    ),
    "DPOTrainer": (
        _tokenizer("0.16.0"),
        *_to_config("beta label_smoothing loss_type max_length max_prompt_length max_target_length truncation_mode"),
        *_to_config("label_pad_token_id padding_value is_encoder_decoder disable_dropout generate_during_eval"),
        *_to_config("precompute_ref_log_probs dataset_num_proc model_init_kwargs ref_model_init_kwargs"),
        *_to_config("model_adapter_name ref_adapter_name reference_free force_use_ref_model"),
        _model_init("0.19.0"),
    ),
    "RewardTrainer": (_tokenizer("0.15.0"), *_to_config("max_length", "0.14.0"), _model_init("0.24.0")),
    "ORPOTrainer": (_tokenizer("0.15.0"),),
    "CPOTrainer": (_tokenizer("0.14.0"),),
    "KTOTrainer": (_tokenizer("0.14.0"), _model_init("1.4.0")),
    "PPOTrainer": (
        _row("dataset", "0.12.0", object, advice=_OLD_PPO),
        _row("config", "0.15.0", object, advice=_OLD_PPO),
    ),
}

# Methods that old subclasses override to change the data or the loss. Where one would go uncalled, the shim refuses.
OVERRIDES = {
    "SFTTrainer": {"_prepare_non_packed_dataloader": "0.15.0", "_prepare_packed_dataloader": "0.15.0"},
    "DPOTrainer": {
        "build_tokenized_answer": "0.10.1",
        "get_batch_logps": "0.12.0",
        **dict.fromkeys(("tokenize_row", "dpo_loss", "concatenated_forward", "get_batch_loss_metrics"), "0.29.0"),
    },
}
