"""Rows of tokens as the model got them, and what the model and the tokenizer make of a token. They stay in memory."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Iterable, Mapping
from itertools import takewhile
from typing import Any, NamedTuple

from compatfix.core import code, functions, models
from compatfix.core.protocols import Module
from compatfix.training.runs.batches import field, is_tensor, rows_in
from compatfix.training.runs.loop import Loop

_DIGESTED = 512  # values a row


class Row(NamedTuple):
    """`mask` is all ones if the model was given none, and empty if it was told in another way what attends to what."""

    ids: list[int]
    labels: list[int]
    mask: list[int]

    @property
    def attended(self) -> list[int]:
        """The tokens that the mask lets through."""
        return [token for token, on in zip(self.ids, self.mask) if on] if self.mask else self.ids


class Text(NamedTuple):
    """Without a tokenizer, no token is known."""

    is_transformers: bool = False  # the model
    has_tokenizer: bool = False
    scores: bool = False  # the loss is that of upstream's model, which skips nothing but -100
    causal: bool = False  # that loss predicts the next token
    decodes: bool = False  # the labels are a text of their own, for a decoder
    bos: int | None = None
    pad: int | None = None
    unknown: int | None = None
    stops: frozenset[int] = frozenset()
    special: frozenset[int] = frozenset()

    @property
    def least_padding(self) -> int:
        """How many padding tokens in a row can be nothing else. It may also be bos, eos or the unknown token."""
        return 3 if self.pad in (self.bos, self.unknown, *self.stops) else 1


def leading(tokens: Iterable[int], token: int | None) -> int:
    """How often that token stands at the start."""
    return len(list(takewhile(lambda one: one == token, tokens)))


def of(inputs: Mapping[str, Any], most: int) -> list[Row]:
    """Whole rows of a batch, up to about so many tokens. None if it is of another shape."""
    ids, labels, mask = (field(inputs, name) for name in ("input_ids", "labels", "attention_mask"))
    if ids is None or ids.dim() != 2 or ids.is_floating_point() or not ids.numel() or most <= 0:
        return []
    count = max(most // ids.shape[1], 1)
    by_token = labels is not None and labels.dim() == 2 and len(labels) == len(ids) and not labels.is_floating_point()
    packed = any(name in inputs for name in ("position_ids", "cu_seq_lens_q")) and mask is None
    if mask is None and inputs.get("attention_mask") is None and not packed:
        mask = ids.new_ones(ids.shape)
    columns = (
        ids,
        labels if by_token and "shift_labels" not in inputs else None,
        mask if mask is not None and mask.shape == ids.shape else None,
    )
    lists: list[Any] = [[[]] * count if column is None else column[:count].tolist() for column in columns]
    rows, positions = [Row(*row) for row in zip(*lists)], field(inputs, "position_ids")
    if not packed or positions is None or positions.shape != ids.shape:
        return rows
    return [one for row, places in zip(rows, positions[:count].tolist()) for one in _unpacked(row, places)]


def _unpacked(row: Row, positions: list[int]) -> list[Row]:
    """The sequences of a flattened row. TRL pads it with tokens that are each at position 0."""
    bounds = [0, *(at for at, position in enumerate(positions) if at and not position), len(positions)]
    parts = (slice(start, end) for start, end in zip(bounds, bounds[1:]) if end - start > 1)
    return [Row(row.ids[part], row.labels[part], [1] * len(row.ids[part])) for part in parts]


def digest(batch: object) -> str:
    """The same for batches of the same rows, in any order. Empty if the batch is not one of tensors, or is constant."""
    count = rows_in(batch) if isinstance(batch, Mapping) else None
    fields = batch.values() if isinstance(batch, Mapping) and count else ()
    tensors = [
        field.flatten(1) if field.dim() > 1 else field[:, None] for field in fields if is_tensor(field) and field.dim()
    ]
    parts = [
        one[:, :: one.shape[1] // _DIGESTED + 1].tolist() for one in tensors if len(one) == count and not one.is_sparse
    ]
    rows = sorted(map(repr, zip(*parts)))
    return hashlib.sha256(repr(rows).encode()).hexdigest()[:16] if len(set(rows)) >= min(count or 1, 2) else ""


def _pairing(loop: Loop, model: Module, fused_head: bool) -> str | None:
    """How the loss pairs logits with labels. TRL's SFTTrainer replaces `forward` with one that always shifts them."""
    by_trl = not functions.is_upstream(model.forward) and functions.is_upstream(model.forward, ("transformers", "trl"))
    if by_trl:
        return "shifted" if loop.is_sft and (fused_head or loop.scores_with_model) else None
    masks_itself = {"shift_attention_mask", "active_loss"} & code.words(model.forward)
    return models.token_loss(model) if loop.scores_with_model and not masks_itself else None


def text_of(loop: Loop, fused_head: bool) -> Text:
    """For a model of transformers."""
    model, tokenizer = models.unwrap(loop.model), loop.tokenizer
    if "transformers.modeling_utils" not in sys.modules or model not in models.pretrained_parts(model)[:1]:
        return Text()
    pairing, decodes = _pairing(loop, model, fused_head), bool(getattr(model.config, "is_encoder_decoder", False))
    text = Text(True, False, pairing is not None, pairing == "shifted" and not decodes, decodes)
    if not hasattr(tokenizer, "all_special_ids"):
        return text
    ends = (
        getattr(one, "eos_token_id", None) for one in (tokenizer, model.config, vars(model).get("generation_config"))
    )
    return text._replace(
        has_tokenizer=True,
        bos=tokenizer.cls_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id,
        pad=tokenizer.pad_token_id,
        unknown=tokenizer.unk_token_id,
        stops=frozenset(
            token for end in ends if end is not None for token in (end if isinstance(end, list) else [end])
        ),
        special=frozenset({*tokenizer.all_special_ids, *getattr(tokenizer, "added_tokens_decoder", ())}),
    )
