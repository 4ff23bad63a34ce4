"""accelerate marks a model that it prepared for evaluation as prepared, and never wraps it for training.

The test here needs no memory of the evaluation, so it also holds for a copy of the model, and for one that was
evaluated before apply().
"""

from __future__ import annotations

from typing import Any

from ..fix import Fix, Hook, source
from ..patching import Patcher
from ..versions import Span

_MARK = "_is_accelerate_prepared"


def _lacks_its_wrapper(accelerator: Any, model: Any) -> bool:
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.nn.parallel import DistributedDataParallel

    kind = accelerator.distributed_type.value
    wraps = kind.startswith("MULTI_") or (kind == "FSDP" and not accelerator.is_fsdp2)
    if not wraps or getattr(accelerator.parallelism_config, "tp_enabled", False):
        return False
    wrapped = (DistributedDataParallel, FullyShardedDataParallel)
    if any(isinstance(module, wrapped) for module in model.modules()):
        return False
    return any(one.requires_grad for one in model.parameters()) and all(
        type(one).__name__ != "DTensor" for one in model.parameters()
    )


def _unprepared(accelerator: Any, model: Any) -> Any:
    """The model as it was before the evaluation, so that autocast and compilation are not applied twice."""
    accelerator._models[:] = [one for one in accelerator._models if one is not model]
    vars(model).pop(_MARK, None)
    inner = vars(model).get("_orig_mod", model._modules.get("_orig_mod"))
    if inner is not None and accelerator.state.dynamo_plugin.backend.value != "NO":
        return _unprepared(accelerator, inner)
    if inner is not None:
        vars(inner).pop(_MARK, None)
    if accelerator.native_amp and hasattr(model, "_original_forward"):
        model.forward = model._original_forward
    return model


def _prepare_model(
    stock: Any, accelerator: Any, /, model: Any, device_placement: Any = None, evaluation_mode: bool = False
) -> Any:
    several = accelerator.distributed_type.value != "NO"
    if several and not evaluation_mode and getattr(model, _MARK, False) and _lacks_its_wrapper(accelerator, model):
        model = _unprepared(accelerator, model)
    return stock(accelerator, model, device_placement, evaluation_mode)


def _patch(patcher: Patcher, module: Any) -> None:
    patcher.wrap(module.Accelerator, "prepare_model", _prepare_model, takes=("device_placement", "evaluation_mode"))


FIX = Fix(
    id="evaluate-before-train",
    severity="lost-work",
    summary="evaluate() or predict() before train() turns DDP off, and every rank trains a model of its own.",
    symptom="No message is printed. The ranks' weights drift apart, and the saved model has seen one rank's data. "
    "A plain Accelerator loop that calls prepare_model(evaluation_mode=True) first is hit too, with DDP or FSDP.",
    remedy="A model that was only prepared for evaluation is wrapped, once, when it is prepared for training.",
    upstream=source("accelerate", "1.14.0", "accelerator.py"),
    affects=({"accelerate": Span("1.14.0")},),
    hooks=(Hook("accelerate.accelerator", _patch),),
    stand_in="two gloo ranks on the CPU",
    changes_numbers=True,
)
