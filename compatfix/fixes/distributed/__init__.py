"""Runs on several ranks or devices."""

MODULES = (
    "ddp_last_batch_sync",
    "eval_loss_ranks",
    "evaluate_before_train",
    "evaluate_before_compiled_train",
    "plateau_per_rank",
    "xla_state",
    "nvidia_smi_once",
    "xla_checkpoint_cache",
    "fsdp_bf16_autocast",
)
