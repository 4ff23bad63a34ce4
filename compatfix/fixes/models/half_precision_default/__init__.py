"""From 5.0, `from_pretrained` without a dtype keeps the checkpoint's, which is mostly bfloat16 or float16.

Such a model is marked when it is loaded, and any cast takes the mark off. `upcasting` acts when training begins.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from itertools import count
from types import ModuleType
from typing import Any

from compatfix import loading, runs
from compatfix.core.record import Fix, Hook, source
from compatfix.core.versions import Span
from compatfix.fixes.models.half_precision_default import boundaries, references, upcasting
from compatfix.fixes.models.half_precision_default.upcasting import ID, MARK
from compatfix.resuming import applying
from compatfix.runs.loop import innermost
from compatfix.runtime import models
from compatfix.runtime.guard import fail_safe
from compatfix.runtime.patching import Patcher
from compatfix.runtime.protocols import Accelerator, Module, Trainer
from compatfix.runtime.state import process

_loads = count(1)
_saved_dtypes: dict[int, object] = {}  # by the id of each config that was loaded without a dtype: that of its file


def _names_a_dtype(load: loading.Load) -> bool:
    return load.kwargs.get("dtype") is not None or load.kwargs.get("torch_dtype") is not None


def _note_config(load: loading.Load) -> None:
    parts = (getattr(load.result, name, None) for name in load.result.sub_configs)
    for config in () if _names_a_dtype(load) else (load.result, *filter(None, parts)):
        _saved_dtypes[id(config)] = getattr(config, "dtype", None)
        weakref.finalize(config, _saved_dtypes.pop, id(config), None)


def _note(load: loading.Load) -> None:
    if load.kind is not loading.MODEL:
        return _note_config(load)
    config, model = load.kwargs.get("config"), load.result
    named_in_config = getattr(config, "dtype", None) not in (None, _saved_dtypes.get(id(config)))
    if not (_names_a_dtype(load) or named_in_config) and upcasting.is_half(model.config.dtype):
        number = next(_loads)
        for part in models.pretrained_parts(model):
            vars(part).setdefault(MARK, number)
            upcasting.marked_models.add(part)
    return None


def _copied(stock: Callable[..., None], model: Module, /, state: dict[str, Any]) -> None:
    stock(model, state)
    if vars(model).get(MARK):
        upcasting.marked_models.add(model)


def _merged(stock: Callable[..., Module], /, *args: Any, **kwargs: Any) -> Module:
    """A merged model has one dtype, as it does unpatched. LoRA's update is rounded to it too."""
    model = stock(*args, **kwargs)
    with fail_safe(ID):
        boundaries.dissolve(model)
    return model


def _apply(
    stock: Callable[..., Module], model: Module, fn: Callable[[Any], Any], /, *args: Any, **kwargs: Any
) -> Module:
    """`to` and `half` of the model or a parent end here. A cast to the present dtype would show in no weight."""
    if vars(model).get(MARK):
        torch = sys.modules["torch"]
        with fail_safe(ID):
            if fn(torch.empty(0, dtype=torch.float32, device="cpu")).dtype != torch.float32:
                vars(model)[MARK] = None
    return stock(model, fn, *args, **kwargs)


def _before_training(trainer: Trainer, run: runs.Run | None = None) -> None:
    """The trial steps of `check` leave the model as it was."""
    undo = upcasting.upcast_for(trainer)
    if run and process.facts.trial:
        run.callback(undo)
    if run and upcasting.is_upcast(trainer.model):
        for hook in upcasting.adapt_teachers(trainer.model):
            run.callback(hook.remove)


def _upcast_all(accelerator: Accelerator, given: list[Module], optimizers: list[Any]) -> None:
    wrapped = accelerator._models if accelerator.num_processes > 1 else []
    free = [one for one in given if one not in wrapped and not upcasting.has_reducer(one)]
    for model in free:
        upcasting.upcast(upcasting.OwnLoop(accelerator), model, optimizers)
    if any(map(upcasting.is_upcast, given)):
        for head in (one for one in free if not models.pretrained_parts(one)):
            upcasting.upcast_head(head, optimizers)


def _prepare(stock: Callable[..., Any], accelerator: Accelerator, /, *args: Any, **kwargs: Any) -> Any:
    """A model counts as trained once an optimizer that holds its weights is prepared, with it or apart."""
    torch = sys.modules["torch"]
    optimizers = [one for one in (*args, *accelerator._optimizers) if isinstance(one, torch.optim.Optimizer)]
    if optimizers and not process.running:
        given = [one for one in (*args, *accelerator._models) if isinstance(one, torch.nn.Module)]
        with fail_safe(ID):
            _upcast_all(accelerator, list(dict.fromkeys(given)), list(map(innermost, optimizers)))
    return stock(accelerator, *args, **kwargs)


def _patch_models(patcher: Patcher, modeling: ModuleType) -> None:
    patcher.wrap(modeling.PreTrainedModel, "_apply", _apply)
    patcher.wrap(modeling.PreTrainedModel, "__setstate__", _copied)


def _patch_peft(patcher: Patcher, tuners: ModuleType) -> None:
    if hasattr(tuners.BaseTuner, "_unload_and_optionally_merge"):  # from 0.18, which transformers 5 needs
        patcher.wrap(tuners.BaseTuner, "_unload_and_optionally_merge", _merged)


def _patch_accelerate(patcher: Patcher, module: ModuleType) -> None:
    patcher.wrap(module.Accelerator, "prepare", _prepare)


FIX = Fix(
    id=ID,
    severity="wrong-training",
    summary="A script that names no dtype trains in the checkpoint's half precision, and learns almost nothing.",
    symptom="No message is printed. In bfloat16 the loss hardly falls. In float16 it becomes NaN, or the run stops "
    'with "Attempting to unscale FP16 gradients".',
    errors=["Attempting to unscale FP16 gradients"],
    remedy="The weights that the optimizer updates are trained in float32, as before 5.0, if they fit the device. A "
    'dtype that you name, also dtype="auto", or a cast that you make is kept.',
    upstream=source("transformers", "5.0.0", "modeling_utils.py"),
    affects=({"transformers": Span("5.0.0")},),
    bites_if=[["half-precision-weights"]],
    hooks=(
        Hook(loading.MODEL.module, _patch_models),
        *loading.AFTER.add(ID, _note, loading.MODEL, loading.CONFIG, loading.AUTO_CONFIG),
        *applying.BEFORE_WEIGHTS.add(ID, lambda resume: _before_training(resume.trainer), applying.HOOK),
        *runs.subscribe(ID, lambda run: _before_training(run.trainer, run)),
        Hook("accelerate.accelerator", _patch_accelerate),
        Hook("peft.tuners.tuners_utils", _patch_peft),
        *references.HOOKS,
    ),
    changes_numbers=True,
    only_if="you fine-tune a checkpoint that is stored in bfloat16 or float16, and name no dtype",
)
