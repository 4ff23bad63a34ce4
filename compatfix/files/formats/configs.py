"""Adds the older spellings to a config.json, and to the configs nested in it."""

from __future__ import annotations

import copy
import json
import math
from collections.abc import Callable, Iterator
from typing import Any

from compatfix.files.formats import renamed, weight_files
from compatfix.files.formats.folder import DIFFERS, EVERY_RELEASE, FAILS, SAME, Change, Conflict, Folder
from compatfix.files.formats.json_files import Json
from compatfix.files.formats.renamed import ROPE

FILE = "config.json"
_ABSENT: Any = object()
_TAG, _NOT_FINITE = "__float__", ("Infinity", "-Infinity", "NaN")


def nodes(config: Json, path: str = "") -> Iterator[tuple[str, Json]]:
    """The nested configs, and then the config itself, each with the start of its keys' paths."""
    for key, value in config.items():
        if isinstance(value, dict) and ("model_type" in value or ROPE in value) and key != "quantization_config":
            yield from nodes(value, f"{path}{key}.")
    yield path, config


def translate(folder: Folder, is_upstreams: bool = True, part: Json | None = None) -> None:
    """The whole file, or one `part` of it.

    A class of the user's own may mean something else by an older key, so there one is only ever added.
    """
    config = part or folder.json(FILE) or {}
    is_upstreams = is_upstreams and "auto_map" not in config
    for path, node in list(nodes(config)):
        translate_rope(folder, path, node, is_upstreams)
        _rename(folder, path, node, is_upstreams, of_rope=False)
        _layers(folder, path, node)
        _floats(folder, path, node)
        if node.get("per_layer_config"):
            _refuse(
                folder, f"{path}per_layer_config", node["per_layer_config"], "layers cannot differ in their settings"
            )
    _flatten(folder, config)
    _tying(folder, config)


def translate_rope(folder: Folder, path: str, node: Json, is_upstreams: bool = True) -> None:
    """One node's rotary settings."""
    if not isinstance(node.get(ROPE), dict):
        return
    # In transformers 5, a flat key replaces the settings of every kind of layer, unless the class knows it from 4.
    is_flat = not any(isinstance(setting, dict) for setting in node[ROPE].values())
    if is_flat or folder.for_reader or node.get("model_type") in renamed.ROPE_BY_LAYER:
        _rename(folder, path, node, is_upstreams, of_rope=True)
        _scaling(folder, path, node)


def _refuse(folder: Folder, key: str, value: object, reason: str, since: str = "5.0.0") -> None:
    folder.changes.append(Change(FILE, key, value, None, DIFFERS, since, obstacle=f"before {since}, {reason}"))


def _at(node: Any, path: tuple[str, ...]) -> Any:
    for key in path:
        node = node.get(key, _ABSENT) if isinstance(node, dict) else _ABSENT
    return node


def rows_for(node: Json) -> list[renamed.Renamed]:
    """Those of the table that hold for a config."""
    own = [row for row in renamed.CONFIG if node.get("model_type") in row.only]
    return [*own, *(row for row in renamed.CONFIG if not row.only and all(row.new != one.new for one in own))]


def _rename(folder: Folder, path: str, node: Json, is_upstreams: bool, of_rope: bool) -> None:
    written: Json = {}
    for row in (row for row in rows_for(node) if (row.new[0] == ROPE) == of_rope):
        if (value := _at(node, row.new)) in (_ABSENT, None):
            continue
        if written.setdefault(row.old, value) != value:
            _refuse(folder, path + ".".join(row.new), value, f"all layers have the same {row.old}")
            continue
        change = Change(FILE, path + row.old, value, row.default, SAME if row.default is None else DIFFERS, row.since)
        if not row.lingers or _is_needed(folder, node, change):
            folder.set(node, change, path + ".".join(row.new), is_upstreams)


def _is_needed(folder: Folder, node: Json, change: Change) -> bool:
    """For a key that lingers."""
    is_idle = change.effect == SAME or change.value == change.instead
    return folder.for_reader or not is_idle or change.key.rpartition(".")[2] in node


def _scaling_in(parameters: object) -> Json | None:
    """None where nothing is scaled."""
    rest = (
        {key: one for key, one in parameters.items() if key not in renamed.NOT_SCALING}
        if isinstance(parameters, dict)
        else {}
    )
    is_plain = rest.keys() <= {"rope_type", "type"} and set(map(str, rest.values())) <= {"default", "axial"}
    return None if is_plain else rest


def _meaning(scaling: Json | None, node: Json) -> Json | None:
    """Without what transformers 5 fills in by itself."""
    if scaling is None:
        return None
    length = node.get("original_max_position_embeddings", node.get("max_position_embeddings"))
    kind = {"mrope": "default", "su": "longrope"}.get(name := str(scaling.get("rope_type", scaling.get("type"))), name)
    return {"original_max_position_embeddings": length, **scaling, "rope_type": kind, "type": kind}


def _scaling(folder: Folder, path: str, node: Json) -> None:
    kind, parameters = node.get("model_type"), node[ROPE]
    scaling = _scaling_in(parameters.get("full_attention", parameters))
    if "sliding_attention" in parameters and _scaling_in(parameters["sliding_attention"]) != (
        scaling if kind in renamed.SCALES_EVERY_LAYER else None
    ):
        return _refuse(
            folder,
            f"{path}{ROPE}.sliding_attention",
            parameters["sliding_attention"],
            "these layers cannot have their own rope scaling",
        )
    if scaling and any(isinstance(one, dict) for one in scaling.values()):
        return None  # by kinds of layer that no earlier release has
    if scaling and kind in renamed.THREE_SCALING_KEYS and scaling.get("rope_type") == "longrope":
        rest = {
            key: one for key, one in scaling.items() if key not in ("rope_type", "original_max_position_embeddings")
        }
        scaling = {**rest, "type": "longrope"}
    given = node.get("rope_scaling")
    if kind in renamed.NEEDS_SCALING and not scaling and not _scaling_in(given):
        return (
            None
            if given
            else folder.replace(node, Change(FILE, f"{path}rope_scaling", {"rope_type": "default"}, None, FAILS))
        )
    if given and not folder.is_fresh:
        if _meaning(_scaling_in(given), node) != _meaning(scaling, node):
            folder.conflicts.append(
                Conflict(FILE, f"{path}rope_scaling", given, path + ROPE, parameters, everywhere=True)
            )
    elif scaling or given:
        folder.set(node, Change(FILE, f"{path}rope_scaling", scaling, None, DIFFERS), path + ROPE)
    return None


def _layers(folder: Folder, path: str, node: Json) -> None:
    kind, types = str(node.get("model_type")), node.get("layer_types")
    key, names = renamed.LAYER_NAMES.get(kind, ("", {}))
    if isinstance(node.get(key), list) and (earlier := [names.get(str(one), one) for one in node[key]]) != node[key]:
        folder.replace(node, Change(FILE, path + key, earlier, node[key], FAILS))
    if kind in renamed.EVERY_NTH_LAYER and isinstance(types, list):
        key, default = renamed.EVERY_NTH_LAYER[kind]
        full = [at for at, one in enumerate(types) if one == "full_attention"]
        fitting = (n for n in (node.get(key), default, *range(1, len(types) + 1)) if type(n) is int and n > 0)
        if every := next((n for n in fitting if full == list(range(0, len(types), n))), None):
            if _is_needed(folder, node, change := Change(FILE, path + key, every, default, DIFFERS)):
                folder.set(node, change, f"{path}layer_types")
        else:
            _refuse(folder, f"{path}layer_types", types, "full attention comes at regular intervals")


def _with_floats(value: Any, convert: Callable[[Any], Any]) -> Any:
    return [_with_floats(item, convert) for item in value] if isinstance(value, list) else convert(value)


def _untagged(value: Any) -> Any:
    return float(value[_TAG]) if isinstance(value, dict) and value.get(_TAG) in _NOT_FINITE else value


def _tagged(value: Any) -> Any:
    return {_TAG: json.dumps(value)} if isinstance(value, float) and not math.isfinite(value) else value


def _floats(folder: Folder, path: str, node: Json) -> None:
    """From 5.0 infinity is written as {"__float__": "Infinity"}. The bare word of earlier releases is not JSON."""
    for key, value in list(node.items()):
        if isinstance(value, (dict, list)) and (plain := _with_floats(value, _untagged)) != value:
            change = Change(FILE, path + key, plain, value, FAILS)
            if folder.for_reader:
                folder.replace(node, change)
            else:
                folder.leave_to_reader(change, "a number that is not finite was written in a form that is not JSON")


def _flatten(folder: Folder, config: Json) -> None:
    """In transformers 5, a key at the top level would win over a later edit of `text_config`."""
    text, since = config.get("text_config"), renamed.FLAT_TEXT.get(str(config.get("model_type")))
    if not since or not isinstance(text, dict):
        return
    if folder.for_reader:
        skipped = (ROPE, "model_type", "architectures", "layer_types", "tie_word_embeddings", "dtype", "torch_dtype")
        for key, value in text.items():
            if key not in skipped and not key.startswith("_") and value is not None:
                folder.set(config, Change(FILE, key, value, "its default", DIFFERS, since), f"text_config.{key}")
    elif "hidden_size" not in config:
        folder.leave_to_reader(Change(FILE, "text_config", text, None, DIFFERS, since), "these lay at the top level")


def _appended(node: Json) -> list[str]:
    """The keys that were added after the save, as upstream sorts its own. transformers 5 saves no `rope_scaling`."""
    keys = list(node)
    first = next((at for at in range(1, len(keys)) if keys[at] < keys[at - 1]), len(keys))
    return [key for at, key in enumerate(keys) if at >= first or key == "rope_scaling"]


def duplicates(config: Json, as_written: bool = False) -> dict[str, Json]:
    """By path, the node of each older key that was added to a file of transformers 5, and only repeats a newer one.

    With `as_written`, only those that a save is given today. compatfix 1.4.0 wrote more.
    """
    added = {path + key: node for path, node in nodes(config) for key in _appended(node)}
    if not added or "auto_map" in config or not is_from_5(config):
        return {}
    bare = copy.deepcopy(config)
    for _, node in list(nodes(bare)):
        for key in _appended(node):
            del node[key]
    folder = Folder.of(FILE, bare)
    folder.for_reader = not as_written
    translate(folder)
    derived = {change.key: change.value for change in folder.changes if not change.obstacle}
    return {path: node for path, node in added.items() if derived.get(path, _ABSENT) == node[path.rpartition(".")[2]]}


def undo_harm(folder: Folder) -> None:
    """Take back what compatfix 1.4.0 wrote, and a save no longer gets."""
    config = folder.json(FILE) or {}
    kept = duplicates(config, as_written=True)
    for path, node in duplicates(config).items():
        if path not in kept:
            key = path.rpartition(".")[2]
            effect = FAILS if key == "rope_scaling" else SAME
            folder.replace(node, Change(FILE, path, None, node[key], effect, EVERY_RELEASE, is_removal=True))
    for path, node in nodes(config) if is_from_5(config) else ():
        for key, value in node.items():
            if not isinstance(value, dict) and (tagged := _with_floats(value, _tagged)) != value:
                folder.replace(node, Change(FILE, path + key, tagged, value, SAME, EVERY_RELEASE))


def is_from_5(config: Json) -> bool:
    """Whether transformers 5 saved it."""
    return str(config.get("transformers_version")).startswith("5.")


def needs_tied_head(config: Json) -> bool:
    """Whether it is of the T5 family with an unscaled output, and says tied. Before 5.0 tying implies the scaling."""
    kind, classes = config.get("model_type"), config.get("architectures") or ()
    is_unscaled = kind in renamed.TYING_SCALES and config.get("scale_decoder_outputs", kind != "mt5") is False
    return is_unscaled and config.get("tie_word_embeddings") is True and "ForConditionalGeneration" in str(classes)


def _tying(folder: Folder, config: Json) -> None:
    """transformers 5 keeps a head that differs from the embeddings, whatever the config says. 4 ties by the config."""
    text, untie = config.get("text_config"), Change(FILE, "tie_word_embeddings", False, True, DIFFERS)
    if not is_from_5(config):
        return
    head = weight_files.head(folder.path) if folder.path and config.get("tie_word_embeddings") is True else None
    if needs_tied_head(config) and head is not None:
        if head == weight_files.NO_HEAD:
            _refuse(folder, "scale_decoder_outputs", False, "a head that is tied to the embeddings is scaled")
        else:
            folder.replace(config, untie)
    elif head == weight_files.OWN_HEAD and config.get("is_encoder_decoder"):
        _refuse(folder, "tie_word_embeddings", True, "the saved head is replaced by the embeddings")
    elif head == weight_files.OWN_HEAD:
        folder.replace(config, untie)
    tied = config.get("tie_word_embeddings")
    if not isinstance(text, dict) or not isinstance(tied, bool) or text.get("tie_word_embeddings") == tied:
        return
    if "tie_word_embeddings" not in text:
        # It is not saved: in transformers 5, some classes prefer it to a later edit of the outer key.
        change = Change(FILE, "text_config.tie_word_embeddings", tied, None, SAME)
        if folder.for_reader:
            folder.replace(text, change)
        elif tied and head == weight_files.NO_HEAD and "ForConditionalGeneration" in str(config.get("architectures")):
            folder.leave_to_reader(change._replace(effect=DIFFERS), "the head is tied by this key, which is missing")
    elif head == (
        weight_files.NO_HEAD if tied else weight_files.OWN_HEAD
    ):  # transformers 4 goes by the language model's config
        folder.replace(text, Change(FILE, "text_config.tie_word_embeddings", tied, not tied, DIFFERS))


def copied(config: Json) -> Json:
    """A copy to translate. It shares the tables of labels, which can be long and are never changed."""
    return copy.deepcopy(
        config, {id(config[name]): config[name] for name in ("id2label", "label2id") if name in config}
    )
