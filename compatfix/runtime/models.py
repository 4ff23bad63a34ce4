"""What can be told about a model without running it."""

from __future__ import annotations

import ast
import functools
import re
import sys
from typing import Any

from compatfix.runtime import functions, stock_loss
from compatfix.runtime.protocols import Module

_SHIFT = r"labels\[(\.\.\.|:), 1:\]"
_OWN_CROSS_ENTROPY = r"CrossEntropyLoss\((ignore_index=-100|reduction=\w+|, )*\)"
_DELEGATION = r"self\.(\w+)\([^\n]*\blabels=labels\b"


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
    if not functions.mentions(model.forward, "loss_function"):
        return True
    return functions.is_upstream(getattr(getattr(type(model), "loss_function", None), "fget", None))


@functools.lru_cache(maxsize=64)
def _text(tree: ast.AST | None) -> str:
    return ast.unparse(tree) if tree else ""


def shifts_labels(function: Any) -> bool:
    """Whether the function's source takes `labels[..., 1:]`."""
    return bool(re.search(_SHIFT, _text(functions.syntax(function))))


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
    text = _text(functions.syntax(model.forward))
    if shifts_labels(model.forward):
        return "shifted"
    if functions.loss_calls(model.forward):
        if (
            _has_causal_loss(model)
            and "shift_labels=" not in text
            and not getattr(model.config, "is_encoder_decoder", False)
        ):
            return "shifted"
        return None
    if re.search(_OWN_CROSS_ENTROPY, text):
        return "in place"
    inner = [model._modules.get(name) for name in re.findall(_DELEGATION, text)]
    return token_loss(inner[0]) if inner and inner[0] is not None else None
