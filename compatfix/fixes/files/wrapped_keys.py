"""A state dict that was taken from DDP, torch.compile or PEFT has their names in its keys. `from_pretrained` finds no
place for those, and initializes the model randomly.
"""

from __future__ import annotations

import sys
from collections.abc import Container

from compatfix.core import messages, tensors
from compatfix.core.fix import Fix, source
from compatfix.core.protocols import Module, Tensor
from compatfix.core.state import process
from compatfix.core.versions import Span, loaded_in
from compatfix.errors import NotRestoredError
from compatfix.files import loading
from compatfix.files.loading import keys, renames

_ID = "wrapped-keys"


def _is_wrapped(name: str, own: Container[str]) -> bool:
    """A script's own module, such as Lightning's, usually holds the model as `self.model`."""
    return name not in own and (name.removeprefix("model.") in own or not keys.WRAPPERS.isdisjoint(name.split(".")))


def _refuse(reason: str, saved: str, expected: str) -> NotRestoredError:
    return NotRestoredError(
        f"the checkpoint has {saved} where the model expects {expected}, and {reason}. To go on with random weights "
        f"there, exclude the fix {_ID!r}."
    )


def _load_wrapped(load: loading.Load) -> None:
    from compatfix.files.loading.stored import Stored

    weights = load.weights
    if not weights or not weights.missing or not weights.unexpected:
        return
    model = weights.model
    names = {one.path for one in tensors.held(model)}
    # A later release saves CLIP's encoders without the prefix that an earlier one expects.
    within = renames.scopes(model) if "renamed-modules" in process.applied else []
    if not within and not any(_is_wrapped(name, names) for name in weights.unexpected):
        return
    stored, own = Stored(weights.files), model.state_dict()
    saved = {name: stored.shape(name) for name in stored.names if _is_wrapped(name, own)}
    fitting = keys.fit(saved, keys.shapes(own), [model.base_model_prefix])
    renamed = renames.places(stored.names, own, within)
    fitting |= {name: place for name, place in renamed.items() if stored.shape(name) == tuple(own[place].shape)}
    lost = {tensors.address(own[name]) or name for name in weights.missing if name in own}
    places = {name: place for name, place in fitting.items() if (tensors.address(own[place]) or place) in lost}
    if not places:
        return
    name, place = next(iter(places.items()))
    if any("lora_" in one and "lora_A" not in one and stored.tensor(one).any() for one in stored.names):
        raise _refuse(
            "it holds an adapter that may or may not be merged. Save the result of merge_and_unload()", name, place
        )
    if not all(tensors.is_whole(own[one]) for one in places.values()) or getattr(model, "is_quantized", False):
        raise _refuse(
            "a quantized, sharded or offloaded model cannot take it. Load it whole, and save it again", name, place
        )
    with sys.modules["torch"].no_grad():
        for name, place in places.items():
            own[place].copy_(stored.tensor(name))
    filled = {tensors.address(own[one]) for one in places.values()}
    missing = {one for one in weights.missing if tensors.address(own.get(one)) not in filled}
    if missing and loaded_in("transformers", Span("5.0.0")):
        missing &= _load_converted(model, {_unwrapped(one): stored.tensor(one) for one in saved if one not in fitting})
    taken = {*places, *(f"{model.base_model_prefix}.{name}" for name in places)}  # some releases report them so
    load.weights = weights._replace(missing=frozenset(missing), unexpected=weights.unexpected - taken)
    messages.acted(
        _ID,
        f"{len(places)} saved keys matched no parameter, such as {name}",
        f"it is loaded as {place}, and so are the others",
    )


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.replace("base_model.model.", "").split(".") if part not in keys.WRAPPERS)


def _load_converted(model: Module, rest: dict[str, Tensor]) -> set[str]:
    """For tensors that transformers 5 renames or fuses, as a mixture's experts. Returns the names that get no value."""
    from compatfix.files.loading.converting_loader import Loader

    loader = Loader(model, "")
    loader.load(None, rest)
    return set(loader.finish().missing_keys)


FIX = Fix(
    id=_ID,
    severity="lost-work",
    summary="A model whose keys hold module., _orig_mod or base_layer loads with random weights.",
    symptom="Only a warning that the weights are newly initialized. The fine-tune is worse than its base model.",
    remedy="Keys that match the model in exactly one way are loaded. If the files also hold an adapter, loading raises "
    "an error.",
    upstream=source("transformers", "5.27.1", "modeling_utils.py"),
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["other-keys"]],
    hooks=loading.AFTER.add(_load_wrapped, loading.MODEL),
    only_if="the state dict was taken from a model under DDP, torch.compile or PEFT",
)
