"""`DataCollatorForLanguageModeling(mlm=False)` makes labels from the ids, whatever labels the rows have.

Only their -100 is taken over: many scripts copy padded ids as labels, and count on the collator to mask the padding.

A subclass with its own `torch_call` is left alone.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from compatfix.core import functions, messages
from compatfix.core.fix import Fix, Hook, issue
from compatfix.core.patching import Patcher
from compatfix.core.protocols import Tensor
from compatfix.core.versions import Span
from compatfix.fixes.data import _collating as collating
from compatfix.training import runs

_ID = "collator-labels"
_on_empty: dict[str, Callable[[], None]] = {}


def _masked(row: Any) -> list[int] | None:
    """Where the row's labels are -100. None unless they are its ids everywhere else."""
    ids, labels = collating.listed(row["input_ids"]), collating.listed(row.get("labels"))
    if not isinstance(labels, (list, tuple)) or len(labels) != len(ids):
        return None
    differing = [at for at, (token, label) in enumerate(zip(ids, labels)) if token != label]
    return differing if all(labels[at] == -100 for at in differing) else None


def _masks(collator: Any, rows: list[Any]) -> list[Any]:
    if collator.mlm or not isinstance(rows[0], Mapping) or "labels" not in rows[0]:
        return []
    # A subclass may look for its markers in the labels, as TRL's collator for completions does.
    if not all(functions.is_upstream(getattr(collator, name)) for name in ("__call__", "torch_call", "numpy_call")):
        return []
    masks = [_masked(row) for row in rows]
    if None in masks:
        messages.say_once(
            "the examples have labels other than their input_ids.\n  DataCollatorForLanguageModeling ignores them, "
            "and trains on the input_ids.\n  To train on your labels, use DataCollatorForSeq2Seq."
        )
        return []
    return masks


def _collate(stock: Any, collator: Any, /, examples: list[Any]) -> Any:
    if not (masks := _masks(collator, examples)):
        return stock(collator, examples)
    try:
        batch = stock(collator, examples)
    except ValueError:  # nothing pads the labels, so rows of several lengths make no tensor
        batch = stock(collator, [{name: row[name] for name in row if name != "labels"} for row in examples])
        messages.acted(_ID)
    places = collating.places(collator, examples, batch["labels"].shape[1])
    labels = batch["labels"]
    had_labels = (labels[:, 1:] != -100).any()  # the loss skips the first column
    for line, place, mask in zip(labels, places, masks):
        if mask and (line[place][mask] != -100).any():
            line[place][mask] = -100
            messages.acted(
                _ID,
                "the collator would have dropped the -100 from your labels",
                "masked tokens now stay out of the loss",
            )
    if had_labels and not (labels[:, 1:] != -100).any():
        _on_empty["install"]()
        messages.say_once(
            f"every label of a batch is -100, so it has a loss of 0 and no gradient ({_ID}).\n"
            "  Drop the examples that have no label, or raise the length limit that cuts their answers off."
        )
    return batch


def _without_nan(stock: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    """The mean over no label is NaN, which the unpatched collator's labels did not give. Its gradient is zero."""
    loss, target = stock(*args, **kwargs), args[1] if len(args) > 1 else kwargs["target"]
    return loss if loss.ndim or target.is_floating_point() else loss.masked_fill((target == -100).all(), 0)


def _start(run: runs.Run) -> None:
    """This process does not see what a worker's collator does."""
    collator = getattr(run.trainer.data_collator, "torch_call", None)
    if run.trainer.args.dataloader_num_workers and getattr(getattr(collator, "__self__", None), "mlm", None) is False:
        _on_empty["install"]()


def _patch(patcher: Patcher, collators: Any) -> None:
    def guard_losses() -> None:
        losses = {"torch.nn.functional": "cross_entropy", "transformers.loss.loss_utils": "fixed_cross_entropy"}
        for module in losses.keys() & sys.modules.keys():
            patcher.wrap(sys.modules[module], losses[module], _without_nan, traced=True)

    patcher.set(_on_empty, "install", cache(guard_losses))
    for name in ("torch_call", "numpy_call"):
        patcher.wrap(collators.DataCollatorForLanguageModeling, name, _collate, takes=("examples",))


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="DataCollatorForLanguageModeling(mlm=False) throws away the -100 of an example's own labels.",
    symptom='No message is printed and the prompts are trained on; or "Unable to create tensor" for such examples of '
    "different lengths.",
    remedy="Tokens that an example's labels mask stay masked, and the labels are padded with the example.",
    upstream=issue(26357),
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["causal-model", "own-labels"]],
    hooks=(Hook("transformers.data.data_collator", _patch), *runs.subscribe(_start)),
    changes_numbers=True,
    only_if="you give that collator examples whose labels mask a prompt",
)
