"""Tokenizers that ship as Python code, and were written for transformers 4."""

from __future__ import annotations

import json
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from compatfix.core import functions, messages
from compatfix.core.calls import Call
from compatfix.core.patching import Patcher, Shadow
from compatfix.core.versions import Span, loaded_in
from compatfix.legacy.models import evidence

FIX_ID = "old-tokenizer-classes"
_WAITING = "_waiting_tokens"  # while it is made: the special tokens that could not be added yet
_EARLIER = "_written_for_4"
_UNSAVED = ("add_bos_token", "add_eos_token")


def _is_5() -> bool:
    return loaded_in("transformers", Span("5.0.0"))


def _is_saved_by_4(keywords: dict[str, Any]) -> bool:
    """transformers 4 wrote this key into every file from 4.27. transformers 5 writes a `backend` too."""
    return "clean_up_tokenization_spaces" in keywords and "auto_map" in keywords and "backend" not in keywords


def _ships_with_old_model(keywords: dict[str, Any]) -> bool:
    """Whether it lies beside a checkpoint that transformers 4 wrote, of a model with code of its own."""
    from transformers.utils import cached_file

    with suppress(OSError, ValueError, TypeError):
        if "auto_map" in keywords and "backend" not in keywords:
            file = cached_file(keywords.get("name_or_path"), "config.json", local_files_only=True)
            config = json.loads(Path(file).read_bytes())
            return "auto_map" in config and str(config.get("transformers_version")).startswith("4.")
    return False


def _lacks_padding_side(cls: Any) -> bool:
    return evidence.owner(cls, "_pad") is not None and not functions.takes(cls._pad, "padding_side")


def _init(stock: Callable[..., None], tokenizer: Any, /, *args: Any, **kwargs: Any) -> None:
    if _WAITING in vars(tokenizer):  # a subclass's `__init__` is running
        return stock(tokenizer, *args, **kwargs)
    # The special tokens could be assigned before the base class was initialized.
    if loaded_in("transformers", Span("4.47.0")):
        vars(tokenizer).setdefault("_special_tokens_map", dict.fromkeys(tokenizer.SPECIAL_TOKENS_ATTRIBUTES))
    waiting: list[Callable[[], int]] = []
    with Shadow(tokenizer, _WAITING, waiting):
        stock(tokenizer, *args, **kwargs)
    for add in waiting:
        messages.acted(FIX_ID)
        add()
    is_old = _is_5() and (waiting or _lacks_padding_side(type(tokenizer)) or _ships_with_old_model(kwargs))
    if is_old or (_is_5() and _is_saved_by_4(kwargs)):
        vars(tokenizer)[_EARLIER] = True
        tokenizer.init_kwargs.pop("backend", None)  # so that a saved copy is recognized too
    if is_old:  # otherwise it may serve one of today's models, which refuse token types
        _return_token_types(tokenizer, kwargs)
    return None


def _return_token_types(tokenizer: Any, keywords: dict[str, Any]) -> None:
    home: Any = next(parent for parent in type(tokenizer).__mro__ if "model_input_names" in vars(parent))
    is_default = tokenizer.model_input_names == home.model_input_names and "model_input_names" not in keywords
    if is_default and home.__name__ == "PreTrainedTokenizerBase":
        tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
        tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names


def _deferred(stock: Callable[..., int], tokenizer: Any, /, *args: Any, **kwargs: Any) -> int:
    """From 4.34 the base class reads the vocabulary, which older classes load after they have called it."""
    try:
        return stock(tokenizer, *args, **kwargs)
    except (AttributeError, TypeError):
        if _WAITING not in vars(tokenizer):
            raise
        vars(tokenizer)[_WAITING].append(partial(stock, tokenizer, *args, **kwargs))
        return 0


def _pad(
    stock: Callable[..., Any], tokenizer: Any, /, *args: Any, padding_side: str | None = None, **kwargs: Any
) -> Any:
    """An override from before 4.45 reads the side from the tokenizer."""
    messages.acted(FIX_ID)
    if padding_side in (None, tokenizer.padding_side):
        return stock(tokenizer, *args, **kwargs)
    with Shadow(tokenizer, "padding_side", padding_side):
        return stock(tokenizer, *args, **kwargs)


def _tokenize(stock: Callable[..., list[str]], tokenizer: Any, /, text: str, **kwargs: Any) -> list[str]:
    """The base class applied `do_lower_case`."""
    if _EARLIER in vars(tokenizer) and getattr(tokenizer, "do_lower_case", False):
        kept = tokenizer.all_special_tokens
        text = "".join(piece if piece in kept else piece.lower() for piece in tokenizer.tokens_trie.split(text))
    return stock(tokenizer, text, **kwargs)


def _decode(stock: Callable[..., str], tokenizer: Any, /, *args: Any, **kwargs: Any) -> str:
    """`convert_tokens_to_string` never got an added token, and a space was put on each side of one."""
    if _EARLIER not in vars(tokenizer):
        return stock(tokenizer, *args, **kwargs)
    given = Call(stock, (tokenizer, *args), kwargs).named()
    ids = [given["token_ids"]] if isinstance(given["token_ids"], int) else given["token_ids"]
    named = set(tokenizer.special_tokens_map.values())
    ordinary = named | {
        one for one in tokenizer.all_special_tokens if tokenizer.convert_tokens_to_ids(one) < tokenizer.vocab_size
    }
    added, runs = tokenizer.get_added_vocab().keys() - ordinary, list[Any]([[]])
    for token in tokenizer.convert_ids_to_tokens(ids, skip_special_tokens=given.get("skip_special_tokens", False)):
        if token in added:
            runs += [token, []]
        else:
            runs[-1].append(token)
    texts = (tokenizer.convert_tokens_to_string(run) if isinstance(run, list) else run for run in runs if run)
    text = (" " if given.get("spaces_between_special_tokens", True) else "").join(filter(None, texts))
    clean = given.get("clean_up_tokenization_spaces")
    clean = tokenizer.clean_up_tokenization_spaces if clean is None else clean
    return str(tokenizer.clean_up_tokenization(text)) if clean else text


def _batch_decode(
    stock: Callable[..., list[str]], tokenizer: Any, /, sequences: Any, *args: Any, **kwargs: Any
) -> list[str]:
    """`decode` got one sequence at a time."""
    if _EARLIER not in vars(tokenizer):
        return stock(tokenizer, sequences, *args, **kwargs)
    kwargs.update(zip(("skip_special_tokens", "clean_up_tokenization_spaces"), args))
    return [tokenizer.decode(sequence, **kwargs) for sequence in sequences]


def install(patcher: Patcher, base: Any) -> None:
    """For the base class of Python tokenizers, and its subclasses from outside the libraries."""
    done = weakref.WeakSet[type]()

    def adapt(cls: Any) -> None:
        if evidence.is_foreign(cls) and cls not in done:
            done.add(cls)
            if "__init__" in vars(cls):
                patcher.wrap(cls, "__init__", _init)
            if "_pad" in vars(cls) and _lacks_padding_side(cls):
                patcher.wrap(cls, "_pad", _pad)
        for subclass in cls.__subclasses__():
            adapt(subclass)

    patcher.on_subclass(base, adapt)
    for name in {"_add_tokens", "_update_total_vocab_size"} & vars(base).keys():
        patcher.wrap(base, name, _deferred)
    if _is_5():
        for name, wrapper in {
            "tokenize": _tokenize,
            "_decode": _decode,
            "batch_decode": _batch_decode,
        }.items():
            patcher.wrap(base, name, wrapper)  # type: ignore[arg-type]
    adapt(base)


def save_settings(tokenizer: Any, path: Path) -> None:
    """transformers 5 leaves these out, since tokenizer.json holds them. Such a tokenizer has no other place."""
    lost = {
        name: getattr(tokenizer, name)
        for name in _UNSAVED
        if name in tokenizer.init_kwargs and hasattr(tokenizer, name)
    }
    if lost and _EARLIER in vars(tokenizer) and path.is_file():
        settings = json.loads(path.read_text(encoding="utf-8")) | lost
        path.write_text(json.dumps(settings, indent=2, sort_keys=True, ensure_ascii=False) + "\n", encoding="utf-8")


def _set_flag(token: str, stock: Callable[[Any, bool], None], tokenizer: Any, value: bool) -> None:
    """Upstream replaces the whole post-processor, and so drops [CLS] and [SEP], even if there is no such token."""
    if getattr(tokenizer, token) is None:
        vars(tokenizer)[f"_add_{token}"] = False
    else:
        stock(tokenizer, value)


def install_flags(patcher: Patcher, backend: Any) -> None:
    """In transformers 4 only tokenizers with such a token had `add_bos_token`, so code tests for it with `hasattr`."""
    for token in ("bos_token", "eos_token"):
        flag = vars(backend)[f"add_{token}"]
        patcher.set(
            backend, f"add_{token}", property(flag.fget, patcher.switched(flag.fset, partial(_set_flag, token)))
        )
