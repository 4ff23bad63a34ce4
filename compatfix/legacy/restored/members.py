"""Members that tokenizers, Trainer and Accelerator have lost. Unlike the rest, they are loaded with their classes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from compatfix.core import messages
from compatfix.core.protocols import Accelerator
from compatfix.errors import OldArgumentError

NOT_SHARDED = None  # Trainer.sharded_ddp without fairscale

_BY_POSITION = ("add_special_tokens", "padding", "truncation", "max_length", "stride", "is_split_into_words")


def _say(method: str, instead: str) -> None:
    messages.acted("old-transformers-names")
    messages.say_once(f"transformers 5.0.0 removed tokenizer.{method}, and compatfix restores it. Use {instead}.")


def _options(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    if len(args) > len(_BY_POSITION):
        raise OldArgumentError(f"Pass the tokenizer's options after {_BY_POSITION[-1]} by keyword.")
    options = {**dict(zip(_BY_POSITION, args)), **kwargs}
    if options.pop("pad_to_max_length", False) and not options.get("padding"):
        limited = options.get("max_length") is not None
        options["padding"] = "max_length" if limited else "longest"
        if limited and options.get("truncation") is None:  # a length without `padding` has always meant truncation
            options["truncation"] = True
    return options


def with_old_padding(stock: Callable[..., Any], self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps upstream's two methods on the releases that still have them, but refuse `pad_to_max_length`."""
    if "pad_to_max_length" not in kwargs:
        return stock(self, *args, **kwargs)
    messages.say_once('Tokenizers no longer take pad_to_max_length, so compatfix passes padding="max_length".')
    texts = 2 if stock.__name__ == "encode_plus" else 1
    return stock(self, *args[:texts], **_options(args[texts:], kwargs))


def encode_plus(self: Any, text: Any, text_pair: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Encode one text or pair."""
    options = _options(args, kwargs)
    if not isinstance(text, str) and not options.get("is_split_into_words"):
        raise OldArgumentError(
            "encode_plus read a list as tokens, but tokenizers now read it as a batch. Pass a string."
        )
    _say("encode_plus", "tokenizer(text)")
    return self(text, text_pair, **options)


def batch_encode_plus(self: Any, batch_text_or_text_pairs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    """Encode a batch of texts or of pairs."""
    options, batch = _options(args, kwargs), list(batch_text_or_text_pairs)
    _say("batch_encode_plus", "tokenizer(texts)")
    first = batch[0][0] if batch and options.get("is_split_into_words") and batch[0] else batch[0] if batch else ""
    if isinstance(first, (list, tuple)) and first:
        return self([pair[0] for pair in batch], [pair[1] for pair in batch], **options)
    return self(batch, **options)


def prepare_seq2seq_batch(
    self: Any,
    src_texts: list[str],
    tgt_texts: list[str] | None = None,
    max_length: int | None = None,
    max_target_length: int | None = None,
    **options: object,
) -> Any:
    """Encode texts, padded and truncated, with their translations as `labels`."""
    _say("prepare_seq2seq_batch", "tokenizer(texts, text_target=...)")
    options = {"padding": "longest", "truncation": True, **options}
    batch = self(src_texts, max_length=max_length, **options)
    if tgt_texts is not None:
        batch["labels"] = self(text_target=tgt_texts, max_length=max_target_length or max_length, **options)[
            "input_ids"
        ]
    return batch


@contextmanager
def as_target_tokenizer(self: Any) -> Iterator[None]:
    """Encode as labels inside the block, which differs only for tokenizers with a target language."""
    _say("as_target_tokenizer", "tokenizer(text_target=...)")
    before, self._in_target_context_manager = getattr(self, "_in_target_context_manager", False), True
    getattr(self, "_switch_to_target_mode", lambda: None)()
    try:
        yield
    finally:
        self._in_target_context_manager = before
        getattr(self, "_switch_to_input_mode", lambda: None)()


def _use_fp16(accelerator: Accelerator) -> bool:
    return bool(accelerator.mixed_precision != "no")  # it was true for bf16 too


use_fp16 = property(_use_fp16)


def _additional(tokenizer: Any) -> Any:
    return vars(tokenizer).get("additional_special_tokens", tokenizer.extra_special_tokens)


def _set_additional(tokenizer: Any, tokens: Sequence[Any] | None) -> None:
    if "_extra_special_tokens" in vars(tokenizer) and "additional_special_tokens" not in vars(tokenizer):
        tokenizer.extra_special_tokens = tokens
    else:  # a subclass assigns it before the base class is initialized, as an attribute of its own
        vars(tokenizer)["additional_special_tokens"] = tokens


def _additional_ids(tokenizer: Any) -> Any:
    own = vars(tokenizer).get("additional_special_tokens_ids")
    return tokenizer.convert_tokens_to_ids(_additional(tokenizer)) if own is None else own


def _set_additional_ids(tokenizer: Any, ids: Sequence[int]) -> None:
    vars(tokenizer)["additional_special_tokens_ids"] = ids


def _map_extended(tokenizer: Any) -> dict[str, Any]:
    tokens = {**tokenizer._special_tokens_map, "additional_special_tokens": list(tokenizer._extra_special_tokens)}
    return {name: token for name, token in tokens.items() if token}


def _all_extended(tokenizer: Any) -> list[Any]:
    tokens: dict[str, Any] = {}
    for token in filter(None, (*tokenizer._special_tokens_map.values(), *tokenizer._extra_special_tokens)):
        tokens.setdefault(str(token), token)
    return list(tokens.values())


additional_special_tokens = property(_additional, _set_additional)
additional_special_tokens_ids = property(_additional_ids, _set_additional_ids)
special_tokens_map_extended, all_special_tokens_extended = property(_map_extended), property(_all_extended)
