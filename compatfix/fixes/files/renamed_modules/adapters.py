"""Lets an adapter's config name the modules as another release does. `adapter-keys` then renames its tensors."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable
from contextvars import ContextVar

from compatfix.core import guard
from compatfix.core.calls import CONTRADICTS, RAISES, Call, Edit
from compatfix.files.formats import modules
from compatfix.files.loading import renames

_PEFTS = "base_model.model."
_saved_keys: ContextVar[Callable[[], Iterable[str]] | None] = ContextVar("saved keys", default=None)


def note_file(call: Call) -> None:
    """Before an adapter is loaded. Its file is read only for a model with renamed modules."""
    hub = {name: call[name] for name in ("subfolder", "revision", "cache_dir", "token") if call[name] is not None}

    def keys() -> Iterable[str]:
        with guard.users_code():
            source = call["model_id"] or call["peft_model_id"]
            return call["adapter_state_dict"] or sys.modules["peft"].load_peft_weights(source, device="cpu", **hub)  # type: ignore[no-any-return]

    call.cleanup.callback(_saved_keys.reset, _saved_keys.set(keys))


def _names(entry: str, path: str) -> bool:
    return f".{path}".endswith(f".{entry}")


def _is_target(targets: str | Iterable[str], path: str) -> bool:
    return (
        bool(re.fullmatch(targets, path)) if isinstance(targets, str) else any(_names(entry, path) for entry in targets)
    )


def _in_file(keys: Iterable[str], others: dict[str, set[str]], within: modules.Scopes) -> tuple[set[str], bool]:
    """The modules that the file has LoRA's tensors for, and whether it has another release's name for any."""
    saved = {key.removeprefix(_PEFTS).partition(".lora_")[0] + "." for key in keys if ".lora_" in key}
    own = {f"{path}." for path in others}
    places = renames.places(saved, own, within)
    return {path[:-1] for path in {*places.values(), *saved & own}}, bool(places)


def retarget(call: Call) -> Edit | None:
    """Before `inject_adapter`. The proof is the adapter's file, or else that PEFT would find no target at all."""
    model, config = call["model"], call.instance.peft_config[call["adapter_name"]]
    targets = getattr(config, "target_modules", None)
    if not targets or "transformers.modeling_utils" not in sys.modules or not (within := renames.scopes(model)):
        return None
    paths = [
        path for path, _ in model.named_modules() if path and not {"base_layer", "modules_to_save"} & {*path.split(".")}
    ]
    if not (keys := _saved_keys.get()) and (
        targets == "all-linear" or any(_is_target(targets, path) for path in paths)
    ):
        return None
    others = {path: renames.other_names(path, within) for path in paths}
    found, is_renamed = _in_file(keys(), others, within) if keys else (set(), False)
    changes: dict[str, object] = {"layers_to_transform": None, "layers_pattern": None} if is_renamed else {}
    if not is_renamed:
        if targets == "all-linear" or any(_is_target(targets, path) for path in paths):
            return None
        found = {path for path in paths if any(_is_target(targets, name) for name in others[path])}
        chosen = getattr(config, "layers_to_transform", None)
        if chosen not in (None, []):
            numbers = {str(number) for number in ([chosen] if isinstance(chosen, int) else chosen)}
            found = {path for path in found if next(filter(str.isdigit, path.split(".")), "") in numbers}
            changes = {"layers_to_transform": None, "layers_pattern": None}
    if not found:
        return None
    changes["target_modules"] = found
    for name in ("rank_pattern", "alpha_pattern"):
        patterns = getattr(config, name, None) or {}
        matches = (
            (path, value)
            for key, value in reversed(patterns.items())
            for path in found
            if any(re.fullmatch(rf"(.*\.)?({key})", other) for other in others[path])
        )
        changes[name] = {**dict(matches), **patterns}
    copied = getattr(config, "modules_to_save", None) or []
    lost = [entry for entry in copied if not any(_names(entry, path) for path in paths)]
    changes["modules_to_save"] = [
        *copied,
        *(path for path in paths if any(_is_target(lost, name) for name in others[path])),
    ] or None
    was = "the adapter's target_modules are another release's names"
    assign = [(config, name, value) for name, value in changes.items() if hasattr(config, name)]
    return Edit(
        CONTRADICTS if is_renamed else RAISES,
        was,
        f"it is put on {len(found)} modules such as {min(found)}",
        assign=assign,
    )
