"""Saving and resuming."""

MODULES = (
    "resume_weights",
    "resume_data_order",
    "resume_rng_state",
    "resume_position",
    "resume_shuffle",
    "resume_sharded_optimizer",
    "resume_config",
    "resume_cpu_ranks",
    "resume_stream",
    "resume_batch_size",
    "resume_adapters",
    "resume_reference",
    "resume_cut_checkpoint",
    "load_state_order",
    "rotation_order",
    "best_checkpoint",
)
