"""The first stage of a run that a setting or a known fault can change. It can then change every later one."""

from __future__ import annotations

# A setting's name holds one of these. The first row that fits holds, and None means that it cannot matter.
_SETTINGS: tuple[tuple[str | None, str], ...] = (
    ("data", "include_eos remove_unused drop_last"),
    (
        None,
        "eval save log hub report tqdm do_ metric best greater memory pin_ prefetch persistent timeout bucket "
        "overwrite local_rank use_cache output_att output_hid return_ torchscript legacy include_ num_proc push "
        "predict generation_ use_cpu no_cuda mps_ foreach fused capturable differentiable decoupled_ find_unused "
        "empty_cache is_decoder add_cross inference_mode _name_or version past_index restore_ skip_ jit_ debug "
        "n_gpu do_sample beams top_k top_p penalty ngram early_stopping diversity typical_p forced_ suppress_ "
        "model_max dataset_batch_size",
    ),
    ("loss", "dropout pdrop layerdrop smoothing neftune average_tokens loss_type lora_alpha rslora rope attn_impl"),
    (
        "loss",
        "bf16 fp16 tf32 mixed_precision device liger compile norm_eps layer_norm_epsilon _act activation_f problem",
    ),
    ("gradient", "checkpointing trainable_values"),
    ("update", "learning_rate warmup scheduler weight_decay adam max_grad_norm optim max_steps num_train_epochs"),
    ("data", "data_seed batch_size accumulation ranks length packing padding pad_to group_by sampling truncation"),
    ("data", "completion_only assistant_only num_workers _token_id num_generations shuffle"),
    ("weights", "seed dtype initializer tie_word vocab_size num_labels init_lora hidden_size layers"),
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


def of_setting(kind: str, name: str) -> str | None:
    """None if it cannot matter, and "" if that is not known."""
    stage = next((stage for stage, parts in _SETTINGS if any(part in name for part in parts.split())), "")
    return stage and _BY_KIND.get(kind, stage) if stage != "" else _BY_KIND.get(kind, "")
