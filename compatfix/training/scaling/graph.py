"""The last few nodes of a loss's autograd graph, read as a weighted sum of terms.

This only looks. It cannot see into a graph that torch.compile has fused, or under hooks on saved tensors (activation
offloading), where unpacking a tensor twice is an error.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

_PASSING = ("Clone", "ToCopy", "Alias", "View", "Squeeze", "Unsqueeze", "Neg", "Add", "Sub", "Rsub")
_JOINING = ("Stack", "Cat", "Gather")  # of scalars, such as the losses of DataParallel's replicas
_MEAN, _SUM = 1, 2  # ATen's codes for `reduction`
_DEPTH = 16


class Term(NamedTuple):
    """One addend. Of the `scalars` that it is multiplied by, a divisor is given as its inverse."""

    node: Any
    scalars: tuple[float, ...] = ()
    written: bool = True  # each of them is a number in the code, and none was computed as a tensor
    averaged: bool = False  # a `mean()` was taken of it
    mean: bool = False  # it is one of torch's own means
    sum: bool = False

    @property
    def weight(self) -> float:
        """The product of its scalars."""
        return abs(math.prod(self.scalars))


def kind(node: Any) -> str:
    """The operation, such as "Div0". A user's own function may be named like one of torch's, and has no kind."""
    cls = type(node)
    own = not getattr(cls, "_forward_cls", torch.Tensor).__module__.startswith("torch")
    return "" if own or node is None else cls.__name__.replace("Backward", "")


def terms(loss: Any) -> list[Term] | None:
    """The addends of a loss, or None where the graph cannot be read."""
    if getattr(loss, "grad_fn", None) is None or _saved_tensors_are_hooked():
        return None
    found = list(_walk(Term(loss.grad_fn, averaged=loss.numel() > 1), loss.output_nr, _DEPTH))
    return None if any(type(term.node).__name__.startswith("CompiledFunction") for term in found) else found


def _saved_tensors_are_hooked() -> bool:
    if current_hooks := getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None):
        return current_hooks(True) is not None
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("hooks are in use"):
            return False
    except RuntimeError:
        return True


def saved(node: Any, name: str) -> Any:
    """What the node keeps for the backward pass, or None."""
    if getattr(getattr(node, f"_raw_saved_{name}", None), "unpack_hook", None) is not None:
        return None
    try:
        return getattr(node, f"_saved_{name}")
    except (RuntimeError, AttributeError):  # it keeps no such thing, or that was freed or changed in place
        return None


def _walk(term: Term, output: int, depth: int) -> Iterator[Term]:
    if _is_torchs_division(term.node):
        yield term._replace(mean=True)
        return
    below, inputs = _through(term, output)
    if inputs and depth:
        for source, number in inputs:
            yield from _walk(below._replace(node=source), number, depth - 1)
    else:
        reduction = _reduction(term.node) or (_MEAN if term.averaged and kind(term.node) and depth else None)
        yield term._replace(mean=reduction == _MEAN, sum=reduction == _SUM)


def _through(term: Term, output: int) -> tuple[Term, list[Any]]:
    """If the node only adds, scales or averages: the term as it is below the node, and the node's inputs. Else none."""
    node, operation = term.node, kind(term.node).rstrip("01")
    inputs = [edge for edge in node.next_functions if edge[0] is not None]
    if kind(node) == "Add0" and [kind(one) for one, _ in inputs] == ["Mul1", "Mul1"]:  # cross_entropy's label smoothing
        return term, list(inputs[0][0].next_functions)
    if operation == "_DDPSink":
        return term, [edge for edge in node.next_functions[output : output + 1] if edge[0] is not None]
    if operation == "Mean":
        return term._replace(averaged=True), inputs
    if operation in _JOINING and term.averaged and not hasattr(node, "_saved_index"):
        return term._replace(averaged=False, scalars=(*term.scalars, 1 / len(node.next_functions))), inputs
    if operation not in ("Mul", "Div") or len(inputs) != 1:
        return term, inputs if operation in _PASSING or (kind(node) == "Sum1" and term.averaged) else []
    first = node.next_functions[0][0] is not None
    other = saved(node, "other" if first else "self") if first or operation == "Mul" else None
    if other is None or torch.as_tensor(other).numel() != 1:  # under a mean, weights for its rows are part of it
        return term, inputs if other is not None and term.averaged else []
    if term.averaged and torch.as_tensor(other).ndim > 0 and _reduction(inputs[0][0]) is None:  # the same, with one row
        return term, inputs
    value = _number(other)
    return _times(term, value if operation == "Mul" else 1 / value if value else math.inf, other), inputs


def _number(value: Any) -> float:
    """Under a dispatch mode, such as torch's counter of FLOPs, `float` raises for a number that torch has wrapped."""
    return float(value.tolist() if isinstance(value, torch.Tensor) and not value.ndim else value)


def _reduction(node: Any) -> int | None:
    return _SUM if kind(node) == "Sum0" else (kind(node) and saved(node, "reduction")) or None


def _times(term: Term, scalar: float, given: Any) -> Term:
    """Torch keeps a number of Python's as a tensor of 64 bits on the host."""
    wide = not isinstance(given, torch.Tensor) or (given.element_size() == 8 and given.is_cpu and given.ndim == 0)
    return term._replace(scalars=(*term.scalars, scalar), written=term.written and wide)


def _is_torchs_division(node: Any) -> bool:
    """Two of torch's means are a sum over the batch size: cross_entropy with probabilities, and kl_div's batchmean."""
    below = node.next_functions[0][0] if kind(node) in ("Div0", "Div1") else None
    if kind(node) == "Div1":  # only torch's own code makes this kind
        return kind(below) == "Neg0" and kind(below.next_functions[0][0]) == "Sum0"  # type: ignore[union-attr]
    if below is None or kind(below) != "Sum0" or node.next_functions[1][0] is not None:
        return False
    outer = below.next_functions[0][0]
    is_kl = {kind(outer), *(kind(one) for one, _ in outer.next_functions)} >= {"Sub0", "Mul0"}
    divisor = saved(node, "other")
    return is_kl and divisor is not None and [_number(divisor)] == list(below._saved_self_sym_sizes[:1])
