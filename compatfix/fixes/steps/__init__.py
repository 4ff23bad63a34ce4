"""What one optimizer step is made of, and what it logs and costs."""

MODULES = (
    "hidden_nan_loss",
    "flops_count",
    "train_mode_walk",
    "lomo_search",
    "rounded_token_count",
    "shifted_token_count",
    "gradient_accumulation",
    "accumulation_window",
    "cut_window",
    "rounded_steps",
    "router_loss_weight",
    "optimizer_train_mode",
)
