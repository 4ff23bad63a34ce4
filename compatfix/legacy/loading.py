"""Old keywords of `from_pretrained`, `push_to_hub` and `add_special_tokens`."""

from __future__ import annotations

from typing import Any

from compatfix.core import functions, messages
from compatfix.core.versions import Span, loaded_in
from compatfix.errors import OldArgumentError
from compatfix.legacy import renames

_TABLES = {
    "model": renames.LOAD_MODEL,
    "from_pretrained": renames.LOAD,
    "push_to_hub": renames.PUSH,
    "add_special_tokens": renames.ADD_TOKENS,
}


def translated(table: str, cls: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """The keywords in today's form. One that the class or its config has itself is left alone."""
    rows = renames.in_this_release(tuple(row for row in _TABLES[table] if row.old in keywords))
    for own in filter(None, (cls, getattr(cls, "config_class", None)) if rows else ()):
        rows = {name: row for name, row in rows.items() if name not in functions.signature(own.__init__).parameters}
    if not rows:
        return keywords
    caller = f"{cls.__name__}.{'from_pretrained' if table == 'model' else table}()"
    new = {name: value for name, value in keywords.items() if name not in rows}
    quantizing = {name: keywords[name] for name, row in rows.items() if row.new == "quantization_config"}
    for name in rows.keys() - quantizing.keys():
        new.update(renames.translate(rows[name], keywords[name], new, caller))
    if quantizing.get("load_in_8bit") or quantizing.get("load_in_4bit"):
        new["quantization_config"] = _quantization(quantizing, new.get("quantization_config"), caller)
    if table == "model" and loaded_in("transformers", Span("5.0.0")):
        _earlier_dtype(new, caller)
    messages.acted("old-loading-arguments")
    return new


def _quantization(old: dict[str, Any], given: Any, caller: str) -> Any:
    import transformers

    messages.say_once(
        f"{caller}: transformers 5.0.0 moved {', '.join(old)} to quantization_config, so compatfix passes that."
    )
    if given is None:
        return transformers.BitsAndBytesConfig(**old)
    if any(old.get(name) and not getattr(given, name, False) for name in ("load_in_8bit", "load_in_4bit")):
        raise OldArgumentError(f"{caller}: {', '.join(old)} and quantization_config differ. Pass only the latter.")
    return given


def _earlier_dtype(keywords: dict[str, Any], caller: str) -> None:
    """Before 5.0 the default was torch's, and half precision for a quantized model; now it is the checkpoint's."""
    if keywords.get("dtype") is None and keywords.get("torch_dtype") is None:
        import torch

        keywords.pop("torch_dtype", None)
        keywords["dtype"] = torch.float16 if keywords.get("quantization_config") else torch.get_default_dtype()
        messages.say_once(
            f"{caller} got a keyword of transformers 4, so it loads in {keywords['dtype']} as that release did. "
            "Pass dtype to choose another."
        )
