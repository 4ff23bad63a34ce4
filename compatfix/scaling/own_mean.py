"""Whether a user's undeclared loss is one micro-batch's mean. Only positive evidence counts, and it is read once.

A mean that Trainer does not divide is too large by the accumulation steps. But dividing one that was divided by hand
would spoil a run that is right, so whatever could be such a division makes the answer no.
"""

from __future__ import annotations

import inspect
import math

from compatfix.runtime import code, functions
from compatfix.runtime.protocols import Tensor, Trainer
from compatfix.scaling import graph, owners
from compatfix.scaling.graph import Term

# Code that names one of these knows of the window, or has a hand in the gradient.
_STEPS = ("accum", "grad_acc", "get_batch_samples", "_get_num_items_in_batch")
_GRADIENT = {"backward", "register_hook", "grad"}
_ENTROPIES = ("NllLoss", "BinaryCrossEntropy")


def is_plain(loss: Tensor, trainer: Trainer, whose: owners.Owners, sizes: set[int], multiplier: int) -> bool:
    """`sizes` are the numbers of micro-batches that a window may be taken to have. `multiplier` is Trainer's own."""
    terms = None if loss._backward_hooks else graph.terms(loss)
    if not terms or not all(term.mean and term.written for term in terms) or _names_the_steps(trainer, whose):
        return False
    if len({id(term.node) for term in terms}) < len(terms):  # the weights of one mean may cancel
        return False
    terms = [term._replace(scalars=(*term.scalars, 1 / multiplier)) for term in terms] if multiplier > 1 else terms
    if sum(term.weight for term in terms) < 0.999:
        return False
    return not any(_may_be_divided(terms, size, multiplier) for size in sizes if size > 1)


def _names_the_steps(trainer: Trainer, whose: owners.Owners) -> bool:
    def words(*holders: object) -> set[str]:
        found = (helper for holder in holders for one in _functions_of(holder) for helper in code.with_helpers(one))
        return {word.lower() for one in found for word in (one.__name__, *code.words(one))}

    def of_steps(names: set[str]) -> bool:
        return any(part in name for name in names for part in _STEPS)

    own = words(trainer, trainer.compute_loss, trainer.training_step, whose.loss_func, whose.model, *whose.model_code())
    callbacks = [words(one) for one in trainer.callback_handler.callbacks]
    return of_steps(own) or bool(own & _GRADIENT) or any(of_steps(one) and one & _GRADIENT for one in callbacks)


def _functions_of(holder: object) -> list[object]:
    if functions.innermost(holder) is None or inspect.isclass(holder):
        return owners.own_methods(holder)
    return [] if functions.is_upstream(holder) else [holder]


def _may_be_divided(terms: list[Term], steps: int, multiplier: int) -> bool:
    for term in terms:
        scalars = term.scalars[: len(term.scalars) - (multiplier > 1)]
        if any(math.isclose(abs(one) * steps, 1, rel_tol=1e-3) for one in (*scalars, term.weight)):
            return True
    # kl_div over as many rows as there are steps: that is its batchmean, or its sum divided by hand.
    if all(graph.kind(term.node) == "Div0" and float(graph.saved(term.node, "other")) == steps for term in terms):
        return True
    # The division may be folded into the weights. A small main weight is plain only as the `a` of `a, (1 - a) * T**2`.
    main = max(term.weight for term in [one for one in terms if graph.kind(one.node).startswith(_ENTROPIES)] or terms)
    if main > 1 / steps:
        return False
    temperature = math.sqrt((sum(term.weight for term in terms) - main) / (1 - main))
    return not math.isclose(temperature, round(temperature), rel_tol=1e-3)
