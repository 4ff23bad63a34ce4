"""What the last few nodes of a loss's autograd graph show about how it was reduced.

This only looks: it runs nothing, and user code sees the same objects as without it. It cannot see into a graph
that torch.compile has fused, or under hooks on saved tensors (activation offloading), where unpacking a tensor
twice is an error.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import torch

_PASSING = ("CloneBackward", "ToCopyBackward", "AliasBackward", "ViewBackward", "NegBackward", "_DDPSinkBackward")
_SELECTING = ("SumBackward", "IndexBackward", "MaskedFillBackward", "MaskedSelectBackward", "SqueezeBackward")
_LOSSES = ("NllLoss", "GatherBackward", "MseLossBackward", "BinaryCrossEntropy")
_MEAN, _SUM = 1, 2  # ATen's codes for `reduction`
_DEPTH = 12


class Term(NamedTuple):
    """One addend of a loss: the node that made it, and the scalars that it was multiplied and divided by."""

    node: Any
    factors: tuple[Any, ...] = ()
    divisors: tuple[Any, ...] = ()

    @property
    def kind(self) -> str:
        """The name of the node's operation."""
        return type(self.node).__name__


def terms(loss: Any) -> list[Term] | None:
    """The addends of a loss, or None where the graph cannot be read."""
    if getattr(loss, "grad_fn", None) is None or _saved_tensors_are_hooked():
        return None
    found = list(_walk(Term(loss.grad_fn), loss.output_nr, _DEPTH))
    return None if any(term.kind.startswith("CompiledFunction") for term in found) else found


def _saved_tensors_are_hooked() -> bool:
    if current_hooks := getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None):
        return current_hooks(True) is not None
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("hooks are in use"):
            return False
    except RuntimeError:
        return True


def _walk(term: Term, output: int, depth: int) -> Iterator[Term]:
    node, kind = term.node, term.kind
    inputs = [edge for edge in node.next_functions if edge[0] is not None]
    if kind == "_DDPSinkBackward":
        inputs = list(node.next_functions[output : output + 1])
    elif kind.startswith(("MulBackward", "DivBackward")) and len(inputs) == 1:
        first = node.next_functions[0][0] is not None
        scalar = _saved(node, "other" if first else "self") if first or kind.startswith("Mul") else None
        if scalar is None or (isinstance(scalar, torch.Tensor) and scalar.numel() != 1):
            inputs = []
        elif kind.startswith("Mul"):
            term = Term(node, (*term.factors, scalar), term.divisors)
        else:
            term = Term(node, term.factors, (*term.divisors, scalar))
    elif not kind.startswith(("AddBackward", "SubBackward", *_PASSING)):
        inputs = []
    if not inputs or depth == 0 or inputs[0][0] is None:
        yield term
        return
    for source, number in inputs:
        yield from _walk(Term(source, term.factors, term.divisors), number, depth - 1)


def _saved(node: Any, name: str) -> Any:
    if getattr(getattr(node, f"_raw_saved_{name}", None), "unpack_hook", None) is not None:
        return None
    try:
        return getattr(node, f"_saved_{name}")
    except RuntimeError:  # freed by an earlier backward pass, or changed in place
        return None


def on_host(scalar: Any) -> float | None:
    """The scalar's value, if reading it needs no wait for a device."""
    if isinstance(scalar, torch.Tensor) and (scalar.device.type != "cpu" or scalar.numel() != 1):
        return None
    return float(scalar)


def count_factors(loss: Any, count: Any, literals: Container[Any] = ()) -> set[float | None] | None:
    """If every addend is divided by `count`: what else each is scaled by (None for one that cannot be read).

    A divisor that merely equals the count is not taken for it if the code has that number among its `literals`.
    """
    found = terms(loss) if count is not None else None
    if not found:
        return None
    factors: set[float | None] = set()
    for term in found:
        others = [divisor for divisor in term.divisors if not _same(divisor, count, literals)]
        if len(others) != len(term.divisors) - 1:
            return None
        factors.add(_ratio(term.factors, others) if _is_bare_sum(term.node) else None)
    return factors


def _same(divisor: Any, count: Any, literals: Container[Any]) -> bool:
    if divisor is count and isinstance(count, torch.Tensor):
        return True
    value = on_host(count)
    return value is not None and value not in literals and on_host(divisor) == value


def _is_bare_sum(node: Any) -> bool:
    """Whether the node adds up per-target losses with no scalar factor or collective on the way."""
    for _ in range(_DEPTH):
        kind, inputs = type(node).__name__, [source for source, _ in node.next_functions if source is not None]
        if kind.startswith(_LOSSES):
            return getattr(node, "_saved_reduction", None) != _MEAN
        if kind.startswith("MulBackward"):
            mask = _saved(node, "other" if node.next_functions[0][0] is not None else "self")
            if not isinstance(mask, torch.Tensor) or mask.numel() == 1:
                return False
        elif not kind.startswith(_SELECTING + _PASSING):
            return False
        if len(inputs) != 1:
            return False
        node = inputs[0]
    return False


def _ratio(factors: Any, divisors: Any) -> float | None:
    ratio = 1.0
    for scalar, power in [(one, 1) for one in factors] + [(one, -1) for one in divisors]:
        value = on_host(scalar)
        if not value:
            return None
        ratio *= value**power
    return ratio


def is_sum(found: list[Term]) -> bool:
    """Whether the loss is a sum over its batch, so that a window's loss is not a mean of its micro-batches'."""
    return any(
        not term.divisors and (term.kind == "SumBackward0" or getattr(term.node, "_saved_reduction", None) == _SUM)
        for term in found[:1]
    )


def mean_cross_entropy(found: list[Term]) -> tuple[Any, Any, int] | None:
    """The target, class weights and ignored index of the loss's one mean cross-entropy, if it has one."""
    nodes = [term.node for term in found if term.kind.startswith("NllLoss")]
    if len(nodes) != 1 or nodes[0]._saved_reduction != _MEAN or (target := _saved(nodes[0], "target")) is None:
        return None
    # Some releases of torch give the index back as an unsigned 64-bit number.
    return target, _saved(nodes[0], "weight"), (nodes[0]._saved_ignore_index + 2**63) % 2**64 - 2**63
