"""Decides which part of a model is trained in float32, and casts it."""

from __future__ import annotations

import re
import sys
import weakref
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

from compatfix import runs
from compatfix.errors import HalfPrecisionError
from compatfix.fixes.models.half_precision_default import boundaries, memory
from compatfix.runtime import messages, models
from compatfix.runtime.guard import stand_aside
from compatfix.runtime.protocols import Accelerator, HasAccelerator, Module, Tensor, Trainer
from compatfix.runtime.tensors import is_whole

ID = "half-precision-default"
# On each PreTrainedModel of a load without a dtype: that load's number. It is plain data, so copies keep it.
MARK = "_loaded_without_dtype"
marked_models: weakref.WeakSet[Module] = weakref.WeakSet()  # those that are alive, copies included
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


def _half_weight(model: Module, without: Container[Tensor] = ()) -> Tensor | None:
    named = (pair for pair in model.named_parameters() if pair[1] not in without)
    return next((one for name, one in named if is_half(one.dtype) and not _ADAPTERS_OWN.search(name)), None)


def _of_an_adapter(model: Module, trained: set[Tensor]) -> _Parts | None:
    """The adapter's modules, and single layers that are trained beside it. LoRA casts its inputs by itself."""
    layers = [copy for one in model.modules() for copy in dict(one._modules.get("modules_to_save", {})).values()]
    lora = [one for name, one in model.named_modules() if "lora_" in name]
    within = {module for one in (*layers, *lora) for module in one.modules()}
    layers += [one for one in model.modules() if lora and one not in within and not any(one.children())]
    layers = [one for one in layers if not trained.isdisjoint(one.parameters())]
    tensors = {weight for one in (*layers, *lora) for weight in one.parameters()}
    if not trained <= tensors or (outer := _half_weight(model, tensors)) is None:
        return None
    cast = [module for one in (*layers, *lora) for module in one.modules()]
    return _Parts(cast, [(one, outer, next(one.parameters())) for one in layers])


def _of_a_whole_model(model: Module, trained: set[Tensor]) -> _Parts:
    kept = list(_kept(model, trained))
    within = {module for one in kept for module in one.modules()}
    cast = [one for one in model.modules() if one not in within]
    outer = next(weight for one in cast for weight in one.parameters(False) if weight in trained)
    return _Parts(cast, [(one, outer, inner) for one in kept if (inner := _half_weight(one)) is not None])


def _followers(loop: HasAccelerator, cast: list[Module]) -> list[Module]:
    """The frozen models that must compute as the trained one does: its copies, such as an EMA, and DPO's reference."""
    marks, reference = {vars(one).get(MARK) for one in cast} - {None}, getattr(loop, "ref_model", None)
    in_reference = set(reference.modules()) if isinstance(reference, sys.modules["torch"].nn.Module) else set()
    found = (one for one in marked_models if (mark := vars(one).get(MARK)) and (mark in marks or one in in_reference))
    return [one for one in found if not has_reducer(one) and all(map(is_whole, one.parameters()))]


def _halves(modules: list[Module]) -> set[Tensor]:
    own = (one for module in modules for one in (*module.parameters(False), *module.buffers(False)))
    return {one for one in own if is_half(one.dtype)}


def is_upcast(model: Module) -> bool:
    """Whether its outputs are float32, although its script may expect half precision."""
    return any(vars(one).get(MARK) and not is_half(one.config.dtype) for one in models.pretrained_parts(model))


def upcast_head(head: Module, optimizers: list[Any]) -> None:
    """For a module that is trained beside an upcast model, and was made in that model's former dtype."""
    if trained := _trained(head, optimizers):
        cast = list(head.modules())
        _cast(head, _Parts(cast, []), _halves(cast), optimizers, next(iter(trained)).dtype)


def adapt_teachers(student: Module) -> list[Any]:
    """Have the other models of the script give float32 too, with the weights that they have. Returns the hooks."""
    others = [one for one in marked_models if vars(one).get(MARK) and is_half(one.config.dtype)]
    inner = {*student.modules(), *(part for one in others for part in one.modules() if part is not one)}
    outer = sys.modules["torch"].empty(0, dtype=sys.modules["torch"].float32)
    teachers = ((one, _half_weight(one)) for one in others if one not in inner)
    return [boundaries.cast_outputs(one, outer, weight) for one, weight in teachers if weight is not None]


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
    parts, half = _of_an_adapter(model, trained), next(iter(trained)).dtype
    if parts is None:
        parts = _of_a_whole_model(model, trained)
        own = set(model.modules())
        parts.cast.extend(part for one in _followers(loop, parts.cast) if one not in own for part in one.modules())
    tensors = _halves(parts.cast)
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


def upcast_for(trainer: Trainer) -> Callable[[], None]:
    """The same, for a Trainer's model."""
    if has_reducer(trainer.model_wrapped):
        return lambda: None
    return upcast(trainer, trainer.model, [trainer.optimizer] if trainer.optimizer else [])


def _cast(
    model: Module, parts: _Parts, tensors: set[Tensor], optimizers: list[Any], half: object
) -> Callable[[], None]:
    """In place, so that tied weights and the optimizers' references stay as they are."""
    torch, dtypes = sys.modules["torch"], {one: one.dtype for one in tensors}
    pretrained = sys.modules["transformers.modeling_utils"].PreTrainedModel
    loaded = [one for one in dict.fromkeys(parts.cast) if isinstance(one, pretrained)]
    configs = [one.config for one in loaded]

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
        encoders = [one.get_encoder() for one in loaded if one.config.is_encoder_decoder]  # `generate` calls these
        for entry in dict.fromkeys([models.without_torch_wrappers(model), *encoders]):
            hooks.append(boundaries.cast_inputs(entry, torch.empty(0, dtype=half), weight))

    def undo() -> None:
        set_dtypes(to_float32=False)
        for hook in hooks:
            hook.remove()

    return undo
