"""Code written for an earlier release, and packages of different times."""

MODULES = (
    "old_loss_overrides",
    "old_method_overrides",
    "old_training_arguments",
    "old_trainer_arguments",
    "old_callback_arguments",
    "old_loading_arguments",
    "old_model_classes",
    "old_transformers_names",
    "old_accelerate_names",
    "old_peft_names",
    "old_trl_names",
    "old_trl_arguments",
    "trl_batch_samples",
    "trl_removed_imports",
    "trl_optional_packages",
    "trl_warnings_issued",
    "unwrap_keep_compile",
    "accelerator_loader_arguments",
    "peft_hybrid_cache",
    "peft_missing_names",
)
