"""The invariants that the watch holds a run to, by name. Each is checked by the module of that name under `watch`."""

INVARIANTS = {
    # Of the batches.
    "no-labels": "Some label is scored. The length limit or a template that is not found can mask them all.",
    "no-end-token": "Examples have a stop token among their labels. Without one, the tuned model never stops.",
    "double-bos": "A row starts with one bos token. A chat template and the tokenizer may each add their own.",
    "padding-scored": "Padding is not among the labels, as it is in a copy of the padded inputs.",
    "padding-attended": "Real tokens do not attend to padding, as they do without an attention mask.",
    "padding-pooled": "A decoder that classifies takes its last real token, which it finds by config.pad_token_id.",
    "labels-shifted": "Labels are not shifted by hand for a loss that shifts them again.",
    "repeated-rows": "Data workers and ranks each yield rows of their own.",
    "untrained-tokens": "The data holds no token whose embedding is new and frozen.",
    "unknown-tokens": "Most of the text is not the unknown token, as it is with another language's tokenizer.",
    # Of the gradients and the weights.
    "missing-gradient": "Trainable layers get a gradient. A detach, a no_grad or a loss made anew cuts them off.",
    "stale-optimizer": "The optimizer holds the model's trainable tensors, also a head that was replaced or resized.",
    "unchanged-weights": "A step changes the weights that have a gradient. In bf16 a usual rate rounds away.",
    "rank-drift": "The ranks hold the same weights. They part when the model is called past its DDP wrapper.",
    # Of a loop that is written by hand.
    "never-zeroed": "A step's gradient is cleared before the next step's is taken.",
    "unused-accumulation": "Where accumulation is configured, the optimizer does not step on every batch.",
}
