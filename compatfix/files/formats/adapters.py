"""The keys of adapter_config.json that earlier releases of PEFT do not know."""

from __future__ import annotations

from compatfix.files.formats import renamed, weight_files
from compatfix.files.formats.folder import DIFFERS, FAILS, Change, Folder
from compatfix.files.formats.json_files import Json

FILE = "adapter_config.json"
_TOLERANT = "0.14.0"


def is_known(key: str) -> bool:
    """Whether the table has it."""
    return key in renamed.ADAPTER_RECORDS or any(key in keys for keys in renamed.ADAPTER_KEYS.values())


def requirement(config: Json, key: str) -> str | None:
    """The PEFT release that a key's value needs; None if a release without the key can do without it."""
    if key in renamed.ADAPTER_RECORDS or config[key] is None:
        return None
    # Without this key a release adapts more modules, and their weights stay at the initial zero.
    if key == "exclude_modules" and config.get("init_lora_weights") is True and not config.get("use_dora"):
        return None
    return next(
        (since for since, keys in renamed.ADAPTER_KEYS.items() if config[key] != keys.get(key, config[key])), None
    )


def translate(folder: Folder) -> None:
    """Remove the newer keys if none asks for anything. Otherwise an earlier release could not load it anyway."""
    config = folder.json(FILE) or {}
    defaults = {key: default for keys in renamed.ADAPTER_KEYS.values() for key, default in keys.items()}
    if config.get("peft_type") != "PREFIX_TUNING":
        del defaults["init_weights"]  # other kinds always had it
    if "num_virtual_tokens" in config:
        defaults["modules_to_save"] = None
    newer = [key for key in config if key in defaults or key == "peft_version"]
    for key in newer:
        if since := requirement(config, key):
            reason = f"it needs PEFT {since}"
            folder.changes.append(Change(FILE, key, config[key], defaults[key], DIFFERS, since, "peft", reason))
    # PEFT 0.22 doubles such a tensor unless the version is there.
    names = weight_files.names(folder.path) if newer and folder.path else None
    needs_version = not names or any(".base_layer.out_proj.lora_" in name for name in names)
    is_at_defaults = all(config[key] == defaults[key] for key in newer if key in defaults)
    for key in newer if is_at_defaults and not ("peft_version" in newer and needs_version) else ():
        folder.replace(config, Change(FILE, key, None, config[key], FAILS, _TOLERANT, "peft", is_removal=True))
