"""Loading, configuring, resizing and saving a model or its tokenizer."""

MODULES = (
    "resize_untied_head",
    "resized_head_redrawn",
    "saved_untied_head",
    "own_model_buffers",
    "own_model_parameters",
    "own_model_init",
    "rope_settings",
    "checkpointing_frozen_inputs",
    "tokenizer_pipeline",
    "norm_weight_decay",
    "scheduler_options",
    "gemma3_token_types",
    "encoder_decoder_count",
    "adapter_reference",
    "adapter_omissions",
    "merge_tied_head",
    "compiled_names",
    "dropped_token_ids",
    "half_precision_default",
    "unsaved_tensors",
)
