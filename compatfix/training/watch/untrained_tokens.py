"""The data holds no token whose embedding is new and frozen."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from compatfix.core import models
from compatfix.core.protocols import Module, Tensor
from compatfix.training.watch.seen import Breach, Seen, need

# For each model that was resized: its first new token, and some values of the last as they were drawn.
_grown: WeakKeyDictionary[Module, tuple[int, Tensor]] = WeakKeyDictionary()


def _table(model: Module) -> Tensor | None:
    """The input embeddings, if this process holds them whole."""
    with suppress(AttributeError, NotImplementedError):
        weight = model.get_input_embeddings().weight
        if type(weight).__name__ == "Parameter" and weight.dim() == 2 and len(weight) and not weight.is_meta:
            return weight.detach()
    return None


def resizing(stock: Callable[..., Any], model: Module, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps `resize_token_embeddings`."""
    size = None if (before := _table(model)) is None else len(before)
    resized = stock(model, *args, **kwargs)
    if size and (after := _table(model)) is not None and len(after) > size:
        _grown[model] = _grown.get(model, (size,))[0], after[-1, :8].to("cpu", copy=True)
    return resized


def breach(seen: Seen) -> Breach | None:
    """The warning, for rows that resizing drew and nothing has written since, and for rows of zeros."""
    model = models.unwrap(seen.loop.model)
    table, rows = _table(model), seen.examples()
    need(table is not None, "this process does not hold the input embeddings whole")
    if table is None or any(weight.requires_grad for weight in model.get_input_embeddings().parameters()):
        return None
    padding = {seen.text.pad, getattr(model.get_input_embeddings(), "padding_idx", None)}
    tokens = sorted({one for row in rows if row.mask for one in row.attended if 0 <= one < len(table)} - padding)
    first, drawn = _grown.get(model, (len(table), None))
    is_as_drawn = drawn is not None and bool((table[-1, :8].cpu() == drawn.to(table.dtype)).all())
    special = [token for token in tokens if token in seen.text.special]  # such as those that a base model only reserves
    new = {token for token in tokens if token >= first and is_as_drawn} | {
        one for one in special if not table[one].any()
    }
    if not new:
        return None
    holding = sum(not new.isdisjoint(row.attended) for row in seen.rows)
    return Breach(
        f"{holding} of {len(rows)} examples hold {len(new)} added tokens whose embeddings are untrained and frozen",
        "The model cannot tell them apart or learn to write them",
        'Add `modules_to_save=["embed_tokens", "lm_head"]` or `trainable_token_indices` to the adapter\'s config',
        "placeholders",
    )
