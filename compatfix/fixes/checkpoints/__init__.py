"""Saving and resuming."""

MODULES = (
    "resume_weights",
    "resume_data_order",
    "resume_rng_state",
    "resume_position",
    "resume_shuffle",
    "resume_sharded_optimizer",
    "resume_config",
    "best_checkpoint",
)
