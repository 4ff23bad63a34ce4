"""From 5.0 `from_pretrained`, and from 4.49 `from_config`, keep the checkpoint's dtype unless one is named.

The optimizer then rounds each new weight to the nearest bfloat16, which is mostly the old one. Such a model is marked
when it is made, and any cast takes the mark off. Only the optimizer's write changes: see `optimizers`.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

from compatfix.core import gate, messages
from compatfix.core.calls import Call
from compatfix.core.fix import TRAINING, Fix, Hook, source
from compatfix.core.patching import Patcher
from compatfix.core.protocols import Module, Trainer
from compatfix.core.state import process
from compatfix.core.versions import Span
from compatfix.files import loading
from compatfix.fixes.models.half_precision_default import marks
from compatfix.fixes.models.half_precision_default.marks import ID, MARK
from compatfix.training import resuming, runs

_saved_dtypes: dict[int, object] = {}  # by the id of each config that was loaded without a dtype: that of its file
_on_first: dict[str, Callable[[], None]] = {}


def _names_a_dtype(keywords: dict[str, Any]) -> bool:
    return keywords.get("dtype") is not None or keywords.get("torch_dtype") is not None


def _dtype_in(config: object) -> object:
    settings = getattr(config, "__dict__", {})
    return settings.get("dtype") or settings.get("torch_dtype")


def _is_named(config: object, keywords: dict[str, Any]) -> bool:
    return _names_a_dtype(keywords) or _dtype_in(config) not in (None, _saved_dtypes.get(id(config)))


def _note_config(load: loading.Load) -> None:
    parts = (getattr(load.result, name, None) for name in load.result.sub_configs)
    for config in () if _names_a_dtype(load.kwargs) else (load.result, *filter(None, parts)):
        _saved_dtypes[id(config)] = _dtype_in(config)
        weakref.finalize(config, _saved_dtypes.pop, id(config), None)


def _mark(model: Module, is_named: bool) -> None:
    torch = sys.modules["torch"]
    if any(weight.dtype in (torch.bfloat16, torch.float16) for weight in model.parameters()):
        marks.put(model, not is_named)
        if not is_named:
            _on_first["install"]()


def _note(load: loading.Load) -> None:
    if load.kind is not loading.MODEL:
        return _note_config(load)
    return _mark(load.result, _is_named(load.kwargs.get("config"), load.kwargs))


def _from_config(stock: Callable[..., Module], cls: type, /, config: Any, **kwargs: Any) -> Module:
    is_named, model = _is_named(config, kwargs), stock(cls, config, **kwargs)
    if not loading.current():  # that of a part, whose model is marked as a whole
        _mark(model, is_named)
    return model


def _copied(stock: Callable[..., None], model: Module, /, state: dict[str, Any]) -> None:
    stock(model, state)
    if MARK in vars(model):
        marks.alive.add(model)
        _on_first["install"]()


def _note_cast(call: Call) -> None:
    """`to` and `half` of the model or a parent end in `_apply`. A cast to the present dtype shows in no weight."""
    torch = sys.modules["torch"]
    if (
        vars(call.instance).get(MARK)
        and call["fn"](torch.empty(0, dtype=torch.float32, device="cpu")).dtype != torch.float32
    ):
        vars(call.instance)[MARK] = False


def _may_be_cast(trainer: Trainer) -> bool:
    if not marks.alive or trainer.model_wrapped is not trainer.model:  # DDP and FSDP fix the dtype
        return False
    from compatfix.fixes.models.half_precision_default import float32

    return not float32.has_master_weights(trainer.accelerator)


def _start(run: runs.Run) -> None:
    if _may_be_cast(run.trainer):
        from compatfix.fixes.models.half_precision_default import float32

        undo = float32.cast_if_float16(run.trainer.model)
        if process.facts.trial:  # `check` leaves the model as it was
            run.callback(undo)


def _before_weights(resume: Call) -> None:
    if _may_be_cast(resume.instance):
        from compatfix.fixes.models.half_precision_default import float32

        if float32.is_saved_wider(resume.instance.model, str(resume["resume_from_checkpoint"])):
            float32.cast_for_checkpoint(resume.instance.model)


def _before_state(call: Call) -> None:
    if marks.alive and (loaded := call["models"]):
        from compatfix.fixes.models.half_precision_default import float32

        if (is_wider := float32.is_saved_wider(loaded[0], call["input_dir"])) and hasattr(loaded[0], "reducer"):
            messages.alarm(f'{ID}: the saved weights are float32, and are rounded. Load with dtype="float32".')
        elif is_wider:
            float32.cast_for_checkpoint(loaded[0])


def _merge(stock: Callable[..., Module], tuner: Module, /, *args: Any, **kwargs: Any) -> Module:
    if not marks.unnamed_in(tuner):
        return stock(tuner, *args, **kwargs)
    from compatfix.fixes.models.half_precision_default import merging

    with merging.stochastically(tuner):
        return stock(tuner, *args, **kwargs)


def _patch_models(patcher: Patcher, modeling: ModuleType) -> None:
    def install() -> None:
        from compatfix.fixes.models.half_precision_default import optimizers

        optimizers.install(patcher)

    patcher.set(_on_first, "install", cache(install))
    for name, wrapper in (("_from_config", _from_config), ("__setstate__", _copied)):
        patcher.wrap(modeling.PreTrainedModel, name, wrapper)
    if marks.alive:  # `apply()` has installed the fixes anew
        _on_first["install"]()


def _patch_peft(class_name: str, patcher: Patcher, module: ModuleType) -> None:
    if "merge_and_unload" in vars(cls := getattr(module, class_name)):  # which class has it depends on the release
        patcher.wrap(cls, "merge_and_unload", _merge)


FIX = Fix(
    id=ID,
    severity="wrong-training",
    summary="A script that names no dtype trains in the checkpoint's half precision, and learns almost nothing.",
    symptom="No message is printed. In bfloat16 the loss hardly falls. In float16 it becomes NaN, or the run stops "
    'with "Attempting to unscale FP16 gradients".',
    errors=["Attempting to unscale FP16 gradients"],
    remedy="In any loop, bfloat16 weights and moments are rounded stochastically, and so is merge_and_unload. A "
    'float16 model is trained in float32. A dtype that you name, also dtype="auto", or a cast of yours is left alone.',
    upstream=source("transformers", "5.0.0", "modeling_utils.py"),
    affects=({"transformers": Span("4.49.0")},),
    bites_if=[["half-precision-weights"]],
    hooks=(
        Hook(loading.MODEL.module, _patch_models),
        *loading.AFTER.add(_note, loading.MODEL, loading.CONFIG, loading.AUTO_CONFIG),
        *resuming.BEFORE_WEIGHTS.add(_before_weights, resuming.HOOK),
        *runs.subscribe(_start),
        gate.before("transformers.modeling_utils:PreTrainedModel._apply", _note_cast),
        gate.before(
            "accelerate.accelerator:load_accelerator_state", _before_state, TRAINING, takes=("input_dir", "models")
        ),
        Hook("peft.tuners.tuners_utils", partial(_patch_peft, "BaseTuner")),
        Hook("peft.tuners.lora.model", partial(_patch_peft, "LoraModel")),
    ),
    changes_numbers=True,
    only_if="you train a half-precision checkpoint and name no dtype; before 5.0, only through from_config",
)
