"""What a record may hold beside weights, which get uploaded. Each list names what is allowed, so nothing new slips in.

No tensor's value gets through: with the base model at hand, a step's loss or gradient confirms a guess at its data.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from compatfix.core import catalogue
from compatfix.core.invariants import INVARIANTS

Part = dict[str, Any]
# The libraries' own names for a model's inputs. Any other is the name of a column of the user's.
_FIELDS = (
    *("input_ids", "attention_mask", "labels", "token_type_ids", "position_ids", "inputs_embeds"),
    *("decoder_input_ids", "decoder_attention_mask", "pixel_values", "input_values", "input_features"),
)
_OTHER_WARNING = "a warning that only the run's log has in full."


def public(part: Part, keys: Mapping[str, Collection[str]]) -> Part:
    """A part that any release wrote, less what is private. `keys` has the allowed settings of some kinds."""
    kept = {name: value for name, value in part.items() if name not in ("trace", "settings")}
    if "warnings" in part:
        kept["warnings"] = list(dict.fromkeys(map(_without_details, part["warnings"])))
    with suppress(KeyError, TypeError, AttributeError):  # it has no trace, or a damaged one
        kept.update(settings=_settings(part["settings"], keys), trace=outline(part["trace"]))
    return kept


def outline(trace: Part) -> Part:
    """Of a trace: the tensors' sizes, and each step's learning rate, shapes and counts."""
    return {"first_step": trace["first_step"], "sizes": trace["sizes"], "steps": list(map(_step, trace["steps"]))}


def _step(step: Part) -> Part:
    data = {
        name: {key: field[key] for key in ("shapes", "count") if key in field}
        for name, field in step["data"].items()
        if name in _FIELDS or name.isdigit()
    }
    shapes = data.get("labels", {}).get("shapes", ())
    if shapes and all(shape.startswith("1x") for shape in shapes):  # the lengths of single answers may tell the answers
        data["labels"].pop("count", None)
    return {"data": data, **{name: step[name] for name in ("rate", "bos", "eos") if name in step}}


def _settings(settings: Part, keys: Mapping[str, Collection[str]]) -> Part:
    return {
        kind: {name: value for name, value in table.items() if kind not in keys or name in keys[kind]}
        for kind, table in settings.items()
    }


def _without_details(warning: str) -> str:
    """A warning names tensors and counts the data. One that begins with an id gets that id's fixed description."""
    name = warning.partition(":")[0]
    description = catalogue.load(name).summary if name in catalogue.INDEX else INVARIANTS.get(name)
    return f"{name}: {description}" if description else _OTHER_WARNING
