"""What the last few nodes of a loss's autograd graph show about how it was reduced.

A run's plan asks this only of a library's loss. Of a user's, only `check` does.

This only looks: it runs nothing, and user code sees the same objects as without it. It cannot see into a graph
that torch.compile has fused, or under hooks on saved tensors (activation offloading), where unpacking a tensor
twice is an error.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

_PASSING = ("CloneBackward", "ToCopyBackward", "AliasBackward", "ViewBackward", "NegBackward", "_DDPSinkBackward")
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
    except (RuntimeError, AttributeError):  # freed or changed in place; or a custom function that is named like torch's
        return None


def on_host(scalar: Any) -> float | None:
    """The scalar's value, if reading it needs no wait for a device."""
    if isinstance(scalar, torch.Tensor) and (scalar.device.type != "cpu" or scalar.numel() != 1):
        return None
    return float(scalar)


def is_sum(found: list[Term]) -> bool:
    """Whether the loss is a sum over its batch, so that a window's loss is not a mean of its micro-batches'."""
    return any(
        not term.divisors and (term.kind == "SumBackward0" or getattr(term.node, "_saved_reduction", None) == _SUM)
        for term in found[:1]
    )


def mean_cross_entropy(found: list[Term]) -> tuple[Any, int] | None:
    """The target and the ignored index of the loss's one mean cross-entropy, if it has one without class weights."""
    nodes = [term.node for term in found if term.kind.startswith("NllLoss")]
    if len(nodes) != 1 or nodes[0]._saved_reduction != _MEAN or (target := _saved(nodes[0], "target")) is None:
        return None
    # Some releases of torch give the index back as an unsigned 64-bit number.
    return (
        (target, (nodes[0]._saved_ignore_index + 2**63) % 2**64 - 2**63) if _saved(nodes[0], "weight") is None else None
    )
