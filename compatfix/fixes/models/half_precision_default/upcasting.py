"""Decides which part of a model is trained in float32, and casts it."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from compatfix import runs
from compatfix.errors import HalfPrecisionError
from compatfix.fixes.models.half_precision_default import boundaries, memory
from compatfix.runtime import messages, models
from compatfix.runtime.guard import stand_aside
from compatfix.runtime.protocols import Accelerator, HasAccelerator, Module, Tensor
from compatfix.runtime.tensors import is_whole

ID = "half-precision-default"
# On each PreTrainedModel of a load without a dtype: that load's number. It is plain data, so copies keep it.
MARK = "_loaded_without_dtype"
_ADAPTERS_OWN = re.compile("lora_|modules_to_save|original_module")


class OwnLoop(NamedTuple):
    """Stands where a Trainer would."""

    accelerator: Accelerator


class _Parts(NamedTuple):
    cast: list[Module]  # each without its submodules
    # The outermost modules that differ in dtype from what is around them, with a weight of the outside and their own.
    boundaries: list[tuple[Module, Tensor, Tensor]]


def is_half(dtype: object) -> bool:
    """Whether it is bfloat16 or float16."""
    return dtype in (sys.modules["torch"].bfloat16, sys.modules["torch"].float16)


def has_reducer(model: Module) -> bool:
    """Whether DDP or FSDP has wrapped it, and so has fixed its dtype."""
    return any(
        type(one).__module__.startswith(("torch.nn.parallel.distributed", "torch.distributed"))
        for one in model.modules()
    )


def _trained(model: Module, optimizers: list[Any]) -> set[Tensor]:
    """Its weights in half precision that will be updated. A PeftModel chooses its adapters' dtype itself."""
    held = {id(weight) for one in optimizers for group in one.param_groups for weight in group["params"]}
    adapters = set(getattr(model, "peft_config", ())) if hasattr(model, "get_base_model") else set()
    named = ((name.split("."), one) for name, one in model.named_parameters())
    weights = (one for path, one in named if adapters.isdisjoint(path) or "modules_to_save" in path)
    return {one for one in weights if one.requires_grad and is_half(one.dtype) and (not optimizers or id(one) in held)}


def _kept(module: Module, trained: set[Tensor], mark: int | None = None) -> Iterator[Module]:
    """The separately loaded models in a tree that stay as they are: frozen, or of a dtype that the user chose."""
    if isinstance(module, sys.modules["transformers.modeling_utils"].PreTrainedModel):
        own = vars(module).get(MARK)
        is_trained = any(vars(one).get(MARK) and not trained.isdisjoint(one.parameters()) for one in module.modules())
        if not is_trained and (not own or own != mark):
            yield module
            return
        mark = own
    for child in module.children():
        yield from _kept(child, trained, mark)


def _half_weight(model: Module) -> Tensor | None:
    named = model.named_parameters()
    return next((one for name, one in named if is_half(one.dtype) and not _ADAPTERS_OWN.search(name)), None)


def _parts(model: Module, trained: set[Tensor]) -> _Parts:
    """The adapter's modules alone, if nothing else is trained. Otherwise the whole model. LoRA casts by itself."""
    copies = [copy for one in model.modules() for copy in dict(one._modules.get("modules_to_save", {})).values()]
    copies = [one for one in copies if not trained.isdisjoint(one.parameters())]
    adapters = [*copies, *(one for name, one in model.named_modules() if "lora_" in name)]
    outer = _half_weight(model)
    if outer is not None and trained <= {weight for one in adapters for weight in one.parameters()}:
        cast = [module for one in adapters for module in one.modules()]
        return _Parts(cast, [(one, outer, next(one.parameters())) for one in copies])
    kept = list(_kept(model, trained))
    within = {module for one in kept for module in one.modules()}
    cast = [one for one in model.modules() if one not in within]
    outer = next(weight for one in cast for weight in one.parameters(False) if weight in trained)
    return _Parts(cast, [(one, outer, inner) for one in kept if (inner := _half_weight(one)) is not None])


def _obstacle(accelerator: Accelerator, model: Module) -> str | None:
    """Why the model is not to be cast."""
    engine, mixed = accelerator.distributed_type.value, accelerator.mixed_precision != "no"
    loaded = models.pretrained_parts(model)
    if engine in ("DEEPSPEED", "MEGATRON_LM") or (engine == "FSDP" and mixed):
        return "the engine keeps float32 weights of its own"
    if any(getattr(one, "is_quantized", False) for one in loaded) or not all(
        is_whole(one) for one in model.parameters() if one.numel()
    ):
        return "the model is quantized, sharded or offloaded"
    if not mixed and any("flash" in str(one.config._attn_implementation) for one in loaded):
        return "flash attention needs half precision, or bf16=True"
    return None


def upcast(loop: HasAccelerator, model: Module, optimizers: list[Any]) -> Callable[[], None]:
    """Cast what is trained in a half precision that nobody chose. Returns the function that undoes this."""
    marked = [one for one in model.modules() if vars(one).get(MARK)]
    trained = _trained(model, optimizers) if marked else set()
    if not any(not trained.isdisjoint(one.parameters()) for one in marked):
        return lambda: None
    if reason := _obstacle(loop.accelerator, model):
        stand_aside([ID], reason, quietly=True)
        return lambda: None
    parts, half = _parts(model, trained), next(iter(trained)).dtype
    tensors = {
        one
        for module in parts.cast
        for one in (*module.parameters(False), *module.buffers(False))
        if is_half(one.dtype)
    }
    need = memory.need(loop.accelerator, tensors, trained)
    name, size = str(half).removeprefix("torch."), f"{memory.increase(tensors, trained) / 1e9:.2g} GB"
    if not all(runs.from_all_ranks(loop, memory.has_room(need))):
        problem = f"the model was loaded in its checkpoint's {name}, and float32, at {size} more, does not fit"
        if name == "float16":
            raise HalfPrecisionError(
                f"{problem}. Training in float16 ends in NaN. Load it with dtype=torch.bfloat16, use an adapter or "
                'DeepSpeed, or pass dtype="auto" to go on as it is.'
            )
        stand_aside([ID], problem, f'{problem}, so it stays {name}. To try anyway, pass dtype="float32".')
        return lambda: None
    undo = _cast(model, parts, tensors, optimizers, half)
    was = f"the weights were loaded in {name}, which rounds small updates away"
    messages.acted(
        ID,
        was,
        f'they are now trained in float32, which takes about {size} more memory with Adam. Pass dtype="auto" '
        f"to keep {name}",
    )
    return undo


def _cast(
    model: Module, parts: _Parts, tensors: set[Tensor], optimizers: list[Any], half: object
) -> Callable[[], None]:
    """In place, so that tied weights and the optimizers' references stay as they are."""
    torch, dtypes = sys.modules["torch"], {one: one.dtype for one in tensors}
    configs = [one.config for one in set(models.pretrained_parts(model)) & set(parts.cast)]

    def set_dtypes(to_float32: bool) -> None:
        for tensor, dtype in dtypes.items():
            tensor.data = tensor.data.to(torch.float32 if to_float32 else dtype)
            if tensor.grad is not None:
                tensor.grad = tensor.grad.to(tensor.dtype)
            for state in (one.state.get(tensor, {}) for one in optimizers):
                moments = {
                    name: one for name, one in state.items() if getattr(one, "ndim", 0) and one.is_floating_point()
                }
                state.update({name: one.to(tensor.dtype) for name, one in moments.items()})
        for config in configs:
            config.dtype = torch.float32 if to_float32 else half

    set_dtypes(to_float32=True)
    hooks = [hook for one in parts.boundaries for hook in boundaries.cast_both_ways(*one)]
    if model in parts.cast:  # the script may have made its inputs in the model's dtype
        weight = next(one for one in model.parameters() if one in tensors)
        hooks.append(boundaries.cast_inputs(models.without_torch_wrappers(model), torch.empty(0, dtype=half), weight))

    def undo() -> None:
        set_dtypes(to_float32=False)
        for hook in hooks:
            hook.remove()

    return undo
