"""The parameters that methods of Trainer have gained, which an override from before does not take."""

# Method, parameter, and the first release that passes it.
LOSS = (("compute_loss", "num_items_in_batch", "4.46.0"), ("training_step", "num_items_in_batch", "4.46.0"))
OTHERS = (
    ("log", "start_time", "4.47.0"),
    ("_maybe_log_save_evaluate", "start_time", "4.47.0"),
    ("get_batch_samples", "device", "4.50.0"),
    ("_maybe_log_save_evaluate", "learning_rate", "4.51.0"),
    ("_get_train_sampler", "train_dataset", "4.52.0"),
    ("create_optimizer", "model", "5.3.0"),
)
