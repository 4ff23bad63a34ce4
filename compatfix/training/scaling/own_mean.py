"""Whether a user's undeclared loss is one micro-batch's mean. Only positive evidence counts, and it is read once.

A mean that Trainer does not divide is too large by the accumulation steps. But dividing one that was divided by hand
would spoil a run that is right, so whatever could be such a division makes the answer no.
"""

from __future__ import annotations

import math
from typing import Any

from compatfix.core import code, functions, source
from compatfix.core.protocols import Tensor, Trainer
from compatfix.training.scaling import graph, owners
from compatfix.training.scaling.graph import Term

# Code that names one of these knows of the window, or has a hand in the gradient.
_STEPS = ("accum", "grad_acc", "get_batch_samples", "_get_num_items_in_batch")
_GRADIENT = {"backward", "register_hook", "grad"}
_ENTROPIES = ("NllLoss", "BinaryCrossEntropy")


def is_plain(loss: Tensor, trainer: Trainer, whose: owners.Owners, sizes: set[int], multiplier: int) -> bool:
    """`sizes` are the numbers of micro-batches that a window may be taken to have. `multiplier` is Trainer's own."""
    terms = graph.terms(loss) or []
    if not all(term.mean and term.written for term in terms) or len({id(term.node) for term in terms}) < len(terms):
        return False  # the weights of one mean that stands twice may cancel
    if sum(term.weight for term in terms) < 0.999 * multiplier or _has_gradient_hooks(loss, whose):
        return False
    own, sizes = _users_code(trainer, whose), sizes - {1}
    callbacks = [owners.own_methods(callback) for callback in trainer.callback_handler.callbacks]
    if knows_the_steps([one for one, _ in own]) or _touches_gradients([one for one, _ in own]):
        return False
    if any(knows_the_steps(methods) and _touches_gradients(methods) for methods in callbacks):
        return False
    # The graph does not show a division inside a mean that is taken by hand, or inside its weights.
    hides = any(term.averaged or graph.kind(term.node).startswith("BinaryCrossEntropy") for term in terms)
    if hides and any(source.divides_by(function, size, holder) for function, holder in own for size in sizes):
        return False
    return not any(_may_be_divided(terms, size, multiplier) for size in sizes)


def ignores_the_count(loss: Tensor, count: float, steps: int, ranks: int, multiplier: int) -> bool:
    """Whether the loss looks like one micro-batch's mean, although its code is given the window's `count`.

    Code may read the count only to log it or to hand it on. A yes leaves the loss as the release treats it.
    """
    terms = graph.terms(loss) or []
    scalars = (abs(scalar) for term in terms for scalar in term.scalars)
    if any(math.isclose(scalar * divisor, 1, rel_tol=1e-3) for scalar in scalars for divisor in (count, steps)):
        return False
    # A sum is a mean by hand if its divisor is well below this rank's part of the count.
    divisors = (multiplier / term.weight for term in terms if term.weight and not term.mean)
    by_hand = any(1 < one < 0.9 * count / ranks for one in divisors)
    return by_hand or sum(term.weight for term in terms if term.mean) >= 0.999 * multiplier


def is_divided_by(loss: Tensor, count: float) -> bool:
    """Whether every term of the loss is a sum over this count."""
    terms = graph.terms(loss) or []
    divided = (not term.mean and any(math.isclose(abs(scalar) * count, 1) for scalar in term.scalars) for term in terms)
    return bool(terms) and all(divided)


def knows_the_steps(found: list[Any]) -> bool:
    """Whether one of these functions names the accumulation steps."""
    names = (word.lower() for one in found for word in (getattr(one, "__name__", ""), *code.words(one)))
    return any(part in name for name in names for part in _STEPS)


def _touches_gradients(found: list[Any]) -> bool:
    return any(code.words(one) & _GRADIENT for one in found)


def _has_gradient_hooks(loss: Tensor, whose: owners.Owners) -> bool:
    hooks = (hook for one in (loss, *whose.model.parameters()) for hook in (one._backward_hooks or {}).values())
    return not all(map(owners.is_a_librarys, hooks))


def _users_code(trainer: Trainer, whose: owners.Owners) -> list[tuple[Any, object]]:
    """Each function of the user's that may have a hand in the loss, with the object that it belongs to."""
    modules = {type(module): module for module in whose.model.modules()}.values()
    waiting = [trainer, *vars(trainer).values(), *modules, *whose.model_code()]
    waiting = [trainer, *filter(callable, waiting)]
    found: dict[Any, object] = {}
    for holder in waiting:
        plain = functions.innermost(holder)
        for function in owners.own_methods(holder) if plain is None else [plain]:
            if function not in found and not owners.is_a_librarys(function) and len(found) < 1000:
                found[function] = holder
                waiting += [
                    variable
                    for variable in code.variables(function).values()
                    if callable(variable) and not isinstance(variable, type)
                ]
    return list(found.items())


def _may_be_divided(terms: list[Term], steps: int, multiplier: int) -> bool:
    """By the weights on top of the means."""

    def is_divided(term: Term) -> bool:
        return any(math.isclose(abs(one) * steps, 1, rel_tol=1e-3) for one in (*term.scalars, term.weight / multiplier))

    # A cross-entropy is the main term. While that is not divided, the whole is not, whatever the others weigh.
    entropies = [one for one in terms if graph.kind(one.node).startswith(_ENTROPIES)]
    if all(map(is_divided, entropies)) if entropies else any(map(is_divided, terms)):
        return True
    # kl_div over as many rows as there are steps is its batchmean, or else its sum divided by hand.
    if all(graph.kind(term.node) == "Div0" and float(graph.saved(term.node, "other")) == steps for term in terms):
        return True
    # A small main weight may have the division folded in, unless the weights are distillation's: a and (1 - a) * T * T.
    main = max(term.weight for term in entropies or terms) / multiplier
    rest = sum(term.weight for term in terms) / multiplier - main
    return main <= 1 / steps and not _is_a_temperature(math.sqrt(rest / (1 - main)))


def _is_a_temperature(number: float) -> bool:
    return math.isclose(2 * number, round(2 * number), rel_tol=1e-4)
