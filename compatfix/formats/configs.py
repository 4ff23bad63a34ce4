"""Adds the older spellings to a config.json, and to the configs nested in it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from compatfix.formats import renamed, weight_files
from compatfix.formats.folder import DIFFERS, FAILS, SAME, Change, Conflict, Folder
from compatfix.formats.json_files import Json
from compatfix.formats.renamed import ROPE

FILE = "config.json"
_ABSENT: Any = object()


def nodes(config: Json, path: str = "") -> Iterator[tuple[str, Json]]:
    """The nested configs, and then the config itself, each with the start of its keys' paths."""
    for key, value in config.items():
        if isinstance(value, dict) and ("model_type" in value or ROPE in value) and key != "quantization_config":
            yield from nodes(value, f"{path}{key}.")
    yield path, config


def translate(folder: Folder, is_upstreams: bool = True) -> None:
    """A class of the user's own may mean something else by an older key, so there one is only ever added."""
    config = folder.json(FILE) or {}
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
    if isinstance(node.get(ROPE), dict):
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
        folder.set(node, change, path + ".".join(row.new), is_upstreams)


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
            folder.set(node, Change(FILE, path + key, every, default, DIFFERS), f"{path}layer_types")
        else:
            _refuse(folder, f"{path}layer_types", types, "full attention comes at regular intervals")


def _floats(folder: Folder, path: str, node: Json) -> None:
    """From 5.0 infinity is written as {"__float__": "Infinity"}."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict) and value.get("__float__") in ("Infinity", "-Infinity", "NaN"):
            return float(value["__float__"])
        return [plain(one) for one in value] if isinstance(value, list) else value

    for key, value in list(node.items()):
        if isinstance(value, (dict, list)) and repr(plain(value)) != repr(value):
            folder.replace(node, Change(FILE, path + key, plain(value), value, FAILS))


def _flatten(folder: Folder, config: Json) -> None:
    text, since = config.get("text_config"), renamed.FLAT_TEXT.get(str(config.get("model_type")))
    if since and isinstance(text, dict):
        skipped = (ROPE, "model_type", "architectures", "layer_types", "tie_word_embeddings", "dtype", "torch_dtype")
        for key, value in text.items():
            if key not in skipped and not key.startswith("_") and value is not None:
                folder.set(config, Change(FILE, key, value, "its default", DIFFERS, since), f"text_config.{key}")


def needs_tied_head(config: Json) -> bool:
    """Whether it is of the T5 family with an unscaled output, and says tied. Before 5.0 tying implies the scaling."""
    kind, classes = config.get("model_type"), config.get("architectures") or ()
    is_unscaled = kind in renamed.TYING_SCALES and config.get("scale_decoder_outputs", kind != "mt5") is False
    return is_unscaled and config.get("tie_word_embeddings") is True and "ForConditionalGeneration" in str(classes)


def _tying(folder: Folder, config: Json) -> None:
    """transformers 5 keeps a head that differs from the embeddings, whatever the config says. 4 ties by the config."""
    text, untie = config.get("text_config"), Change(FILE, "tie_word_embeddings", False, True, DIFFERS)
    if not str(config.get("transformers_version", "")).startswith("5."):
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
        folder.replace(text, Change(FILE, "text_config.tie_word_embeddings", tied, None, SAME))
    elif head == (
        weight_files.NO_HEAD if tied else weight_files.OWN_HEAD
    ):  # transformers 4 goes by the language model's config
        folder.replace(text, Change(FILE, "text_config.tie_word_embeddings", tied, not tied, DIFFERS))
