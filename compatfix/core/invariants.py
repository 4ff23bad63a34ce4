"""The watch's checks by name, each with what it warns of. The module of that name under `watch` runs it."""

INVARIANTS = {
    # Of the batches.
    "no-labels": "Every label is -100, as when the length limit cuts the answers off or a template is not found.",
    "no-end-token": "No example has a stop token among its labels, so the fine-tuned model does not learn to stop.",
    "double-bos": "Examples start with two bos tokens, as when a chat template and the tokenizer each add one.",
    "padding-scored": "Padding is counted in the loss, as when the labels are a copy of the padded inputs.",
    "padding-attended": "Real tokens attend to padding, as they do without an attention mask.",
    "padding-pooled": (
        "A decoder classifies from a padding position, because config.pad_token_id is not the tokenizer's."
    ),
    "labels-shifted": "Labels are shifted by hand for a loss that shifts them again.",
    "repeated-rows": "Data workers or ranks yield the same examples.",
    "untrained-tokens": "The data holds tokens whose embeddings are new and frozen.",
    "unknown-tokens": "Most of the text is the unknown token, as it is with another language's tokenizer.",
    # Of the gradients and the weights.
    "missing-gradient": (
        "Trainable layers get no gradient, because of a detach, a no_grad or a loss that was copied into a new tensor."
    ),
    "zero-gradient": "The gradient is exactly zero in every step, as when all rollouts get the same reward.",
    "stale-optimizer": "The optimizer lacks trainable tensors, such as a head that was replaced or resized.",
    "unchanged-weights": "Weights that have a gradient do not change, as when bf16 rounds the update away.",
    "rank-drift": "The weights differ between ranks, as when the model is called without its DDP wrapper.",
    # Of a loop that is written by hand.
    "never-zeroed": "Gradients are not zeroed between optimizer steps.",
    "unused-accumulation": "Accumulation is configured, and the optimizer still steps on every batch.",
}
