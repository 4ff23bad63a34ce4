"""The two cases in which a model is cast: float16, which cannot be trained as it is, and a checkpoint in float32."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

import torch

from compatfix.core import messages, models
from compatfix.core.guard import stand_aside
from compatfix.core.protocols import Accelerator, Module, Tensor
from compatfix.core.tensors import is_whole
from compatfix.errors import HalfPrecisionError
from compatfix.files.formats import weight_files
from compatfix.fixes.models.half_precision_default import marks

Undo = Callable[[], None]
_HALVES = (torch.bfloat16, torch.float16)
_DTYPE_KEYS = {"dtype", "torch_dtype"}
widened: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  # the tensors that were cast, by id


def has_master_weights(accelerator: Accelerator) -> bool:
    """Whether the engine keeps float32 weights of its own."""
    engine = accelerator.distributed_type.value
    return engine in ("DEEPSPEED", "MEGATRON_LM") or (engine == "FSDP" and accelerator.mixed_precision != "no")


def _trained(model: Module, dtypes: tuple[object, ...], held: Iterable[Tensor] | None = None) -> list[Module]:
    """Its parts that were loaded without a dtype, can be cast, and have a weight to train in one of these dtypes."""
    ids = None if held is None else set(map(id, held))

    def is_trained(weight: Tensor) -> bool:
        return weight.requires_grad and weight.dtype in dtypes and (ids is None or id(weight) in ids)

    def can_be_cast(part: Module) -> bool:
        has_values = all(is_whole(weight) for weight in part.parameters() if weight.numel())
        return not getattr(part, "is_quantized", False) and (has_values or _waits_for_rank_0(part))

    return [part for part in marks.unnamed_in(model) if any(map(is_trained, part.parameters())) and can_be_cast(part)]


def _waits_for_rank_0(part: Module) -> bool:
    """Under FSDP's `cpu_ram_efficient_loading`. Each rank must come to the same dtype by itself."""
    return all(weight.is_meta for weight in part.parameters()) and not hasattr(part, "hf_device_map")


def _set_dtypes(dtypes: dict[Tensor, object], configs: list[tuple[object, str, object]]) -> None:
    for tensor, dtype in dtypes.items():
        tensor.data = tensor.data.to(dtype)  # in place, so that ties and an optimizer's references hold
        if tensor.grad is not None:
            tensor.grad = tensor.grad.to(dtype)
    for config, name, dtype in configs:
        setattr(config, name, dtype)


def _cast(parts: list[Module], was: str, beside: Iterable[Tensor] = ()) -> Undo:
    held = (tensor for part in parts for tensor in (*part.parameters(), *part.buffers()))
    before = {tensor: tensor.dtype for tensor in (*held, *beside) if tensor.dtype in _HALVES}
    configs = [inner.config for part in parts for inner in models.pretrained_parts(part)]
    named = [(config, name, vars(config)[name]) for config in configs for name in vars(config).keys() & _DTYPE_KEYS]
    undo = partial(_set_dtypes, before, named)
    try:
        _set_dtypes(dict.fromkeys(before, torch.float32), [(config, name, torch.float32) for config, name, _ in named])
    except torch.cuda.OutOfMemoryError as error:
        undo()
        advice = 'Load it with dtype="bfloat16", or pass dtype="auto" to go on as it is'
        raise HalfPrecisionError(f"{was}, and the model does not fit its device in float32. {advice}.") from error
    widened.update((id(tensor), tensor) for tensor in before)
    if before:
        messages.acted(marks.ID, was, 'the model is now trained in float32. Pass dtype="auto" to keep its dtype')
    return undo


def cast_if_float16(model: Module, held: Iterable[Tensor] | None = None, fails: bool = True) -> Undo:
    """`held` are the optimizer's parameters, if it exists. Without them, the model's other layers are cast too.

    Unless the training `fails` in float16, a model stays so beside another that does, as their outputs may meet.
    """
    parts = _trained(model, (torch.float16,), held)
    own = {id(weight) for part in parts for weight in part.parameters()}
    trained = own | set(map(id, held or ()))
    others = (weight for other in list(marks.alive) for weight in other.parameters() if id(weight) not in trained)
    if parts and not fails and any(weight.dtype == torch.float16 for weight in others):
        stand_aside([marks.ID], 'the model learns little in float16, and another is in it too. Pass dtype="float32"')
        return lambda: None
    beside = _beside(model.parameters()) if parts and held is None else []
    return _cast(parts, "the weights were loaded in float16, which cannot be trained", beside)


def _beside(weights: Iterable[Tensor]) -> list[Tensor]:
    """Those in float16 that belong to no loaded model, as a head that was made in `model.dtype`."""
    loaded = marks.weights(is_unnamed=True) | marks.weights(is_unnamed=False)
    return [weight for weight in weights if weight.dtype == torch.float16 and id(weight) not in loaded]


def cast_beside(held: Iterable[Tensor]) -> None:
    """For an optimizer of which a model was cast."""
    _set_dtypes(dict.fromkeys(_beside(held), torch.float32), [])


def is_saved_wider(model: Module, folder: str) -> bool:
    """Whether a checkpoint holds more values of four bytes than the model does, so that loading would round them."""
    if not _trained(model, _HALVES):
        return False
    files = [file for start in ("model", "adapter_model") for file in Path(folder).glob(f"{start}*.safetensors")]
    saved = sum(found.wide_values for found in map(weight_files.header, files) if found)
    return saved > sum(
        value.numel() for value in model.state_dict().values() if torch.is_tensor(value) and value.element_size() == 4
    )


def cast_for_checkpoint(model: Module) -> None:
    """Before such a checkpoint is loaded."""
    _cast(_trained(model, _HALVES), "resuming would have rounded the checkpoint's float32 weights")
