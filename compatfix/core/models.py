"""What can be told about a model without running it."""

from __future__ import annotations

import ast
import functools
import sys
from typing import Any

from compatfix.core import code, functions, source, stock_loss
from compatfix.core.protocols import Module

# On each PreTrainedModel in half precision: whether no dtype was named. It is plain data, so copies keep it.
WITHOUT_DTYPE = "_loaded_without_dtype"
_SHIFTS = ("labels[..., 1:]", "labels[:, 1:]")


def is_compiled(module: Module) -> bool:
    """Whether torch.compile has wrapped the module or its `forward`, or compiled it in place."""
    in_place = getattr(module, "_compiled_call_impl", None) is not None
    return in_place or "_orig_mod" in module._modules or hasattr(module.forward, "_torchdynamo_orig_callable")


def without_torch_wrappers(model: Module) -> Module:
    """The model under DataParallel, DDP, FSDP, DeepSpeed's engine and torch.compile."""
    children = model._modules
    wrapper = type(model).__module__.partition(".")[0] in ("torch", "torch_xla", "deepspeed")
    inner = [children[name] for name in ("module", "_fsdp_wrapped_module", "_orig_mod") if name in children]
    return without_torch_wrappers(inner[0]) if inner and (wrapper or "_orig_mod" in children) else model


def unwrap(model: Module) -> Module:
    """The model under those and PEFT. A user's own wrapper is the model, whatever methods it has."""
    model = without_torch_wrappers(model)
    if hasattr(type(model), "get_base_model") and functions.is_upstream(model.forward, ("peft",)):
        inner = model.get_base_model()
        return model if inner is model else unwrap(inner)
    return model


def pretrained_parts(model: Module) -> list[Module]:
    """Every PreTrainedModel in a model, itself included."""
    base = sys.modules["transformers.modeling_utils"].PreTrainedModel
    return [module for module in model.modules() if isinstance(module, base)]


def computes_upstreams_loss(model: Module) -> bool:
    """Whether `forward` is upstream's or Liger's, and no subclass has put a `loss_function` of its own behind it."""
    if not functions.is_upstream(model.forward, ("transformers", "liger_kernel")):
        return False
    if "loss_function" not in code.words(model.forward):
        return True
    return functions.is_upstream(getattr(getattr(type(model), "loss_function", None), "fget", None))


def _has_causal_loss(model: Module) -> bool:
    """Without reading the property, which may log, and which a recorder may be wrapping."""
    losses = stock_loss.mapping()
    # Upstream goes by the class's name, which a subclass changes; what the labels mean goes by who wrote `forward`.
    writer = next(parent for parent in type(model).__mro__ if "forward" in vars(parent))
    loss_type = stock_loss.named_in(writer) or vars(model).get("loss_type")
    return vars(model).get("_loss_function", losses.get(loss_type, losses["ForCausalLM"])) is losses["ForCausalLM"]


def token_loss(model: Module) -> str | None:
    """How an upstream model's own loss pairs logits with labels: "shifted", "in place", or None if unknown.

    Read from the source of its `forward`, for when there is no loss to look at.
    """
    if not computes_upstreams_loss(model):
        return None
    pairing, parts = _pairing(functions.innermost(model.forward))
    if pairing == "by loss_function":
        decoder_only = not getattr(model.config, "is_encoder_decoder", False)
        return "shifted" if decoder_only and _has_causal_loss(model) else None
    inner = model._modules.get(parts[0]) if parts else None
    return pairing if inner is None else token_loss(inner)


@functools.lru_cache(maxsize=64)
def _pairing(forward: Any) -> tuple[str | None, list[str]]:
    """What a `forward` does with its labels; if it does not score them, the submodules that it hands them to."""
    if any(ast.unparse(node) in _SHIFTS for node in source.nodes(forward, ast.Subscript)):
        return "shifted", []
    calls = [
        (ast.unparse(call.func), {keyword.arg: ast.unparse(keyword.value) for keyword in call.keywords})
        for call in source.nodes(forward, ast.Call)
    ]
    if source.loss_calls(forward):
        return None if any("shift_labels" in keywords for _, keywords in calls) else "by loss_function", []
    entropies = [keywords for name, keywords in calls if name.endswith("CrossEntropyLoss")]
    if any(one.get("ignore_index", "-100") == "-100" and {*one} <= {"ignore_index", "reduction"} for one in entropies):
        return "in place", []
    return None, [name.removeprefix("self.") for name, keywords in calls if keywords.get("labels") == "labels"]
