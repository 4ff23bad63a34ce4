"""The first stage of a run that a setting or a known bug can change. It can then change every later one."""

from __future__ import annotations

from fnmatch import fnmatchcase

# The names that cannot matter, by kind. A config's are spelt out, since each model brings keys of its own.
_IDLE = {
    "arguments": "eval_* *_eval *_eval_* *save_* log_* logging_* hub_* report_* *tqdm do_train do_predict *metric* "
    "*best* greater_* *_pin_* *prefetch* *persistent* *timeout ddp_bucket_* overwrite_* local_rank use_cache "
    "use_legacy_* include_num_* include_tokens_* include_inputs_* *num_proc push_* predict* generation_* use_cpu "
    "no_cuda use_mps_* *find_unused* *empty_cache* past_index restore_* *jit_* debug dataset_batch_size",
    "config": "use_cache output_attentions output_hidden_states output_scores return_dict* torchscript is_loaded_* "
    "_attn_implementation_* tf_legacy_loss use_bfloat16 do_sample num_beam* top_k top_p *_penalty *_ngram_size "
    "early_stopping typical_p forced_?os_token_id *suppress_tokens max_length min_length num_return_sequences",
    "adapter": "inference_mode",
    "tokenizer": "model_max_length",
    "optimizer": "foreach fused capturable differentiable decoupled_*",
}
# The first row that fits holds.
_STAGES = (
    ("loss", "*dropout* *pdrop *layerdrop *smoothing* neftune* average_tokens* loss_type lora_alpha *rslora *rope_*"),
    ("loss", "bf16 fp16* tf32 mixed_precision device *liger* *compile*"),
    ("loss", "*norm_eps* *_act activation activation_f* problem_type"),
    ("loss", "_attn_implementation *softcapping *_scaling *_multiplier is_decoder sliding_window"),
    ("gradient", "*checkpointing* trainable_values"),
    ("update", "learning_rate warmup* lr_scheduler* weight_decay adam* adafactor max_grad_norm optim"),
    ("update", "max_steps num_train_epochs"),
    ("data", "data_seed *batch_size* *accumulation* ranks *length *packing* *padding* pad_to* group_by* *sampling*"),
    ("data", "truncation* *completion_only* assistant_only* *num_workers *_token_id num_generations *shuffle*"),
    ("data", "*include_eos remove_unused* *drop_last"),
    ("weights", "seed dtype initializer* *tie_word* *vocab_size num_labels init_lora* *hidden_size *_layers r"),
    ("weights", "target_modules modules_to_save"),
)
_BY_KIND = {"tokenizer": "data", "collator": "data", "optimizer": "update"}

FAULTS = {
    fix_id: stage
    for stage, fix_ids in {
        "weights": "resize-untied-head resized-head-redrawn own-model-init own-model-parameters",
        "data": "tokenizer-pipeline data-seed eos-as-padding collator-labels sft-end-of-text packing-drops-masks "
        "answer-header sampler-epoch accumulation-window",
        "loss": "gradient-accumulation shifted-token-count router-loss-weight rounded-token-count labels-shifted-twice "
        "label-smoothing-shift settable-loss-function flattened-rows rope-settings own-model-buffers adapter-reference "
        "dpo-precomputed-reference fsdp-bf16-autocast",
        "gradient": "checkpointing-frozen-inputs ddp-last-batch-sync evaluate-before-train cut-window",
        "update": "scheduler-options rounded-steps norm-weight-decay",
    }.items()
    for fix_id in fix_ids.split()
}
FAULTS_OF_CALLS = {
    **dict.fromkeys(("tokenizer-pipeline", "tokenizer-vocabulary", "whisper-language"), "data"),
    **dict.fromkeys(("rope-settings", "yarn-length", "own-model-buffers", "attention-maps"), "outputs"),
    **dict.fromkeys(
        ("generation-config-overridden", "pipeline-max-length", "generate-while-checkpointing"), "generation"
    ),
    **dict.fromkeys(("wrapped-keys", "renamed-modules", "own-model-init", "own-model-parameters"), "weights"),
}


def of_setting(kind: str, name: str) -> str | None:
    """None if it cannot matter, and "" if that is not known."""
    if _fits(name, _IDLE.get(kind, "")):
        return None
    return _BY_KIND.get(kind) or next((stage for stage, patterns in _STAGES if _fits(name, patterns)), "")


def _fits(name: str, patterns: str) -> bool:
    """A nested setting goes by its own name, or by that of its table."""
    return any(fnmatchcase(part, one) for part in name.split(".") for one in patterns.split())
