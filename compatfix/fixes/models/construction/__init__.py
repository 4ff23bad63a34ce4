"""`from_pretrained` builds a model without memory or without initializers, and leaves what it does not load for
`_init_weights` to fill. A user's model fills its own tensors in `__init__`.

That one call is recorded. Just before `_init_weights`, which so has the last word, each tensor that is not loaded gets
the value that it was given there.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from compatfix.core.record import Hook
from compatfix.fixes.guard import deciding
from compatfix.runtime import functions, messages
from compatfix.runtime.patching import Patcher, intercept
from compatfix.runtime.protocols import Module

if TYPE_CHECKING:
    from compatfix.fixes.models.construction.refilling import Construction

BUFFERS, PARAMETERS = "own-model-buffers", "own-model-parameters"
_MOVING = ("_move_missing_keys_from_meta_to_device", "_move_missing_keys_from_meta_to_cpu")

_applied: dict[str, bool] = {}
# By the id of each model that is being loaded: how it was made, and the keys that its checkpoint lacks.
_loading: dict[int, tuple[Construction, set[str]]] = {}


def _refilled(made: Construction, missing: Container[str], initialize: Callable[[], Any]) -> Any:
    from compatfix.fixes.models.construction.recording import Writes, block_of

    lost, failed, model_name = [], [], type(made.model).__name__
    with deciding(PARAMETERS), made.as_then():
        for place in made.lost(missing):
            if (fix_id := PARAMETERS if place.is_parameter else BUFFERS) in _applied:
                try:
                    made.refill(place)
                except Exception:  # whatever the constructor called, this must not end the loading
                    failed.append(place.path)
                lost.append((fix_id, place, place.tensor, block_of(place.tensor)))
    if not lost:
        return initialize()
    with Writes() as writes:
        result = initialize()
    for fix_id, place, tensor, block in lost:
        if place.tensor is not tensor or block_of(tensor) != block or block in writes.blocks:
            continue
        if place.path not in failed:
            kind = "parameters" if place.is_parameter else "buffers"
            messages.acted(fix_id, f"loading left {kind} of {model_name} unfilled", "they are as __init__ made them")
        elif not tensor.is_meta:  # one without memory fails loudly when it is used
            messages.alarm(f"{place.path} of {model_name} has no value after loading. Set it in _init_weights.")
    return result


def _note_missing(stock: Any, model: Module, /, missing_keys: Any, *args: Any, **kwargs: Any) -> Any:
    if id(model) in _loading:
        _loading[id(model)][1].update(missing_keys)
    return stock(model, missing_keys, *args, **kwargs)


def _initialize(stock: Any, model: Module, /, *args: Any, **kwargs: Any) -> Any:
    if id(model) not in _loading:
        return stock(model, *args, **kwargs)
    return _refilled(*_loading.pop(id(model)), lambda: stock(model, *args, **kwargs))


def _apply(stock: Any, function: Any) -> Any:
    """Before 4.51: `model.apply(model._initialize_weights)`, after which the checkpoint is copied in."""
    from compatfix.fixes.models.construction.refilling import places

    model = stock.__self__
    if function != model._initialize_weights or id(model) not in _loading:
        return stock(function)
    every = places(model, aliases=True)
    waiting = {place.path for place in every if not getattr(place.module, "_is_hf_initialized", False)}
    return _refilled(_loading.pop(id(model))[0], waiting, lambda: stock(function))


def _patch(patcher: Patcher, modeling: Any) -> None:
    base = modeling.PreTrainedModel
    moving = next((name for name in _MOVING if hasattr(base, name)), None)
    if moving and "_fast_init" in functions.parameters(base._load_pretrained_model):
        moving = None  # 4.50 has that method, but calls it only with `low_cpu_mem_usage`

    def from_pretrained(stock: Any, model_class: type, /, *args: Any, **kwargs: Any) -> Any:
        if model_class.__module__.startswith("transformers.") or modeling.is_deepspeed_zero3_enabled():
            return stock(model_class, *args, **kwargs)
        from compatfix.fixes.models.construction.refilling import Construction

        def init(build: Any, model: Module, /, *args: Any, **kwargs: Any) -> None:
            once.undo()
            initializers = getattr(modeling, "TORCH_INIT_FUNCTIONS", {})
            _loading[id(model)] = Construction(model, lambda: build(model, *args, **kwargs), initializers), set()
            stack.callback(_loading.pop, id(model), None)
            if not moving:
                stack.enter_context(intercept(model, "apply", _apply))

        with ExitStack() as stack:
            stack.callback((once := Patcher()).undo)
            once.wrap(model_class, "__init__", init)
            return stock(model_class, *args, **kwargs)

    patcher.wrap(base, "from_pretrained", from_pretrained)
    if moving:
        patcher.wrap(base, moving, _note_missing, takes=("missing_keys",))
        patcher.wrap(base, "_initialize_missing_keys", _initialize)


_SHARED = Hook("transformers.modeling_utils", _patch)


def hooks(fix_id: str) -> tuple[Hook, ...]:
    """The hooks of either fix."""
    return _SHARED, Hook(_SHARED.module, lambda patcher, _: patcher.set(_applied, fix_id, True))
