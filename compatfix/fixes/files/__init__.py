"""Saved files that do not load as what was saved: on another release, or under other names."""

MODULES = (
    "older_spellings",
    "disagreeing_spellings",  # sees a config before `newer_files` drops the newer spelling
    "newer_files",
    "older_files",
    "newer_adapter_config",
    "newer_checkpoint",
    "adapter_keys",
    "wrapped_keys",
)
