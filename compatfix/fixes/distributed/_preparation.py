"""A model that accelerate has prepared for evaluation only.

Nothing here needs a memory of the evaluation, so it also holds for a copy of the model, and for one that was
evaluated before apply().
"""

from __future__ import annotations

from typing import Any

MARK = "_is_accelerate_prepared"


def lacks_its_wrapper(accelerator: Any, model: Any) -> bool:
    """Whether this accelerator would put DDP or FSDP around the model for training, and neither is there."""
    if accelerator.distributed_type.value == "NO":
        return False
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.nn.parallel import DistributedDataParallel

    kind = accelerator.distributed_type.value
    wraps = kind.startswith("MULTI_") or (kind == "FSDP" and not getattr(accelerator, "is_fsdp2", False))
    if not wraps or getattr(getattr(accelerator, "parallelism_config", None), "tp_enabled", False):
        return False
    wrapped = (DistributedDataParallel, FullyShardedDataParallel)
    if any(isinstance(module, wrapped) for module in model.modules()):
        return False
    return any(weight.requires_grad for weight in model.parameters()) and all(
        type(weight).__name__ != "DTensor" for weight in model.parameters()
    )


def unprepared(accelerator: Any, model: Any) -> Any:
    """The model as it was before the evaluation, so that autocast and compilation are not applied twice."""
    accelerator._models[:] = [one for one in accelerator._models if one is not model]
    vars(model).pop(MARK, None)
    inner = vars(model).get("_orig_mod", model._modules.get("_orig_mod"))
    if inner is not None and accelerator.state.dynamo_plugin.backend.value != "NO":
        return unprepared(accelerator, inner)
    if inner is not None:
        vars(inner).pop(MARK, None)
    if accelerator.native_amp and hasattr(model, "_original_forward"):
        model.forward = model._original_forward
    return model
