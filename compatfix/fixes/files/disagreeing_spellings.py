"""A file can hold both spellings of a setting, and an edit by hand then changes only one of them."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from compatfix.core import gate, messages
from compatfix.core.calls import CONTRADICTS, Call
from compatfix.core.fix import SERVICE, Fix, source
from compatfix.core.state import process
from compatfix.core.versions import Span, loaded, loaded_in
from compatfix.files import loading

if TYPE_CHECKING:
    from compatfix.files.formats.folder import Folder

_ID = "disagreeing-spellings"


def _report(folder: Folder) -> None:
    from compatfix.files.formats.folder import brief

    for conflict in folder.conflicts:
        used = (
            conflict.old_key
            if conflict.everywhere or loaded_in("transformers", Span(fixed=conflict.since))
            else conflict.new_key
        )
        messages.helped(_ID, CONTRADICTS)
        messages.say_once(
            f"{conflict.file} has {conflict.old_key}={brief(conflict.old_value)}, but {conflict.new_key} says "
            f"{brief(conflict.new_value)}. This release uses {used}. Make them agree, or delete the one that you do "
            "not mean."
        )


def _read_config(call: Call) -> None:
    if not isinstance(call.result, dict):
        return
    from compatfix.files.formats import configs
    from compatfix.files.formats.folder import Folder

    config, is_5 = call.result, loaded_in("transformers", Span("5.0.0"))
    if is_5:  # where they would stay on the config, or replace a newer key
        for path, node in configs.duplicates(config).items():
            del node[path.rpartition(".")[2]]
    if "auto_map" not in config:  # code of the user's own may mean something else by either key
        configs.translate(folder := Folder.of(configs.FILE, configs.copied(config)))
        _report(folder)
    # transformers 5 lets a `rope_scaling` that was added by hand replace all of `rope_parameters`, with the base.
    for path, node in configs.nodes(config) if is_5 else ():
        if node.get("rope_scaling"):
            configs.translate_rope(Folder(lambda name: None), path, node)


def _read_model(load: loading.Load) -> None:
    """Releases also disagree on what some settings compute."""
    from compatfix.files.formats import differences

    config = load.result.config
    is_eager_doge = config.model_type == "doge" and config._attn_implementation == "eager"
    if type(load.result).__module__.startswith("transformers.") and not is_eager_doge:
        settings = {**vars(getattr(config, "text_config", None) or config), "model_type": config.model_type}
        for sentence in differences.on(settings, loaded("transformers") or "", process.applied):
            messages.say_once(sentence)


def _read_tokenizer(load: loading.Load) -> None:
    from compatfix.files.formats import tokenizers
    from compatfix.files.formats.folder import Folder

    path = Path(str(load["pretrained_model_name_or_path"]), load.kwargs.get("subfolder") or "")
    if os.path.isfile(path / tokenizers.TEMPLATE):
        tokenizers.translate_chat_template(folder := Folder.at(path))
        _report(folder)


FIX = Fix(
    id=_ID,
    severity="lost-work",
    summary="An edit of config.json or a chat template is ignored, as the release reads the same setting from another "
    "key or file.",
    symptom="No message is printed. The edit works on one release, and not on another.",
    remedy="Loading names both values, and the one that is used. A rope_scaling that you add keeps rope_theta. Loading "
    "also warns if this release is known to compute the model wrongly.",
    upstream=source("transformers", "5.0.0", "modeling_rope_utils.py"),
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["always"]],
    hooks=(
        gate.after(f"{loading.CONFIG.module}:PretrainedConfig._dict_from_json_file", _read_config),
        *loading.AFTER.add(_read_tokenizer, loading.TOKENIZER),
        *loading.AFTER.add(_read_model, loading.MODEL),
    ),
    kind=SERVICE,
)
