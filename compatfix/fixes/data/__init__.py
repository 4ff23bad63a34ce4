"""Shuffling, batching and scoring."""

MODULES = (
    "prediction_order",
    "stale_eval_set",
    "eval_workers_leak",
    "peft_eval_loss",
    "seq2seq_rows",
    "nested_labels",
    "sampler_epoch",
    "data_seed",
    "eval_loss_batches",
    "eos_as_padding",
    "collator_labels",
    "sft_end_of_text",
    "flattened_rows",
    "packing_drops_masks",
    "answer_header",
    "dpo_precomputed_reference",
)
