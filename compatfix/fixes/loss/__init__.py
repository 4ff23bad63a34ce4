"""How a model's own loss is chosen, placed and lined up with its labels."""

MODULES = (
    "loss_function_compile",
    "default_loss_compile",
    "settable_loss_function",
    "labels_device",
    "labels_shifted_twice",
    "label_smoothing_shift",
)
