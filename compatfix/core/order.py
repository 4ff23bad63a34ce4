"""The order of the stages of each method that has several, outermost or earliest first.

A stage goes by its fix's id, or by the name of the mechanism that several fixes share. One that is not listed comes
after the listed ones, by name, so a fix needs a line here only if its place matters.
"""

from __future__ import annotations

# These come before all others: one installs fixes that then take part in the call, and one redirects the user's saves.
WAKING, RECORDING = "waking", "recording"
_OLD_OVERRIDES = ("old-callback-arguments", "old-trainer-arguments", "old-method-overrides", "old-loss-overrides")

ORDER: dict[str, tuple[str, ...]] = {
    "before loading": (
        "old-loading-arguments",  # translates keywords, so every later stage sees this release's
        "new-arguments",
        "newer-files",  # makes upstream find translated files
        "own-model-parameters",  # keeps what __init__ computes
    ),
    "after loading": (
        "wrapped-keys",  # loads the tensors that upstream found no place for, so later stages see them as loaded
        "newer-files",  # ties a head that a newer release saved tied
        "older-files",
        "own-model-parameters",
    ),
    "before saving": (
        "old-generation-settings",  # moves them off the config, which upstream would refuse
        "newer-files",  # turns rope_parameters into the attributes of transformers 4
        "old-adapter-state-dict",  # so that every later stage sees all of the model's tensors
        "compiled-names",  # takes torch.compile's wrappers out, so every later stage sees the model's own names
    ),
    "after saving": ("old-tokenizer-classes", "adapter-omissions", "older-spellings"),  # the last translates all files
    "before a checkpoint": ("old-method-overrides", "resume-cut-checkpoint", "rotation-order"),
    "before resumed weights": ("half-precision-default", "resume-reference"),  # the reference has the model's dtype
    "of the run's loader": ("rounded-steps", "resuming"),
    # What a later one intercepts, it intercepts outside the earlier ones. The watch sees the step as the user does.
    "start of a run": (
        *("hidden-nan-loss", "flops-count", "scaling", "accumulation-window", "cut-window", "ddp-last-batch-sync"),
        *("evaluate-before-compiled-train", "xla-checkpoint-cache", "train-loader", "resuming", "resume-reference"),
        *("best-checkpoint", "half-precision-default", "resume-progress", "run-record", "watch"),
    ),
    "__init__": ("old-trl-arguments",),  # it tells an old call by its keywords, which the others translate
    "train": (*_OLD_OVERRIDES, "flattened-rows", "resuming", "run"),
    "evaluate": _OLD_OVERRIDES,
    "predict": _OLD_OVERRIDES,
    "compute_loss": ("scaling", "label-smoothing-shift"),
    "_get_num_items_in_batch": ("scaling", "rounded-token-count"),
    "get_eval_dataloader": ("eval-workers-leak", "stale-eval-set", "prediction-order"),
    "load_adapter": ("old-adapter-state-dict", "adapter-keys", "adapter-omissions"),
    "_dict_from_json_file": ("newer-files", "disagreeing-spellings"),  # the second sees both spellings
    "torch_call": ("collator-labels", "eos-as-padding"),
    "numpy_call": ("collator-labels", "eos-as-padding"),
    "save_state": ("run-record", "load-state-order"),
    "load_state": ("run-record", "load-state-order"),
    "__iter__": ("load-state-order", "loader-state"),
    "skip_first_batches": ("load-state-order", "loader-state", "resume-data-order"),
    # These are closures, which nest as they are installed: the innermost first.
    "loss_function": (
        "loss-function-compile",
        "default-loss-compile",
        "settable-loss-function",
        "labels-shifted-twice",
    ),
}


def rank(place: str, name: str) -> tuple[int, str]:
    """What to sort a stage by."""
    listed = (WAKING, RECORDING, *ORDER.get(place, ()))
    return listed.index(name) if name in listed else len(listed), name
