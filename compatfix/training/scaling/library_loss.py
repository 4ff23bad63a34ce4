"""What a library's loss is, from what was observed of it: counted, a mean, or neither; and over which targets.

No release or model is listed here. A later one that fixes a loss shows that in its calls, its graph or its code.
"""

from __future__ import annotations

import inspect
import math
from typing import Any

import torch

from compatfix.core import code, functions, models, source
from compatfix.core.protocols import Module, Tensor
from compatfix.training.runs.batches import field
from compatfix.training.scaling import COUNT, graph
from compatfix.training.scaling.observer import LIGER_LOSS, Call, Source
from compatfix.training.scaling.plan import COUNTED, LEFT, MEAN, LibraryLoss
from compatfix.training.scaling.window import LABELS, PRESHIFTED, SHIFTED, Batch, Targets

_TOKEN_LOSSES = ("ForCausalLMLoss", "ForMaskedLMLoss", "ForTokenClassification")
_ADDED = {"aux_loss", "z_loss"}  # micro-batch means that upstream's models add to a counted loss
UNCLEAR = f"the model reads {COUNT} in a way that compatfix has not seen, so it may be fixed already"


def read(loss: Tensor, made: Source, batch: Batch | None) -> LibraryLoss | None:
    """None if it is not a library's after all. `batch` is the micro-batch, if the library got its labels unchanged."""
    model, calls = made.model, made.calls
    if made.smoothing is not None:
        targets = SHIFTED if made.smoothing.get("shift_labels") else LABELS
        return LibraryLoss(MEAN if made.given is None else COUNTED, targets if batch else None)
    uses = {uses_count(call) for call in calls}
    if None in uses or (model is not None and not calls and not _scores_inline(model)):
        return None
    # DataParallel's replicas make one call each.
    by_call = _targets_of(calls[0], batch, model is None) if batch and 0 < len(calls) <= loss.numel() else None
    terms = graph.terms(loss) or []
    plain = bool(terms) and all(term.mean and term.written for term in terms)
    may_count = made.given is not None and not plain and model is not None and _names_count(model)
    if True in uses and not plain:
        added = model is not None and len(calls) == 1 and _adds_a_mean(model, made.outputs)
        mended = added and (may_count or not all(term.written for term in terms[1:]))
        return LibraryLoss(COUNTED, by_call, added and not mended)
    if made.given is not None and not plain and _is_divided_by(terms, made.given):
        return LibraryLoss(COUNTED, by_call or _targets_in_graph(model, batch, terms))
    if may_count:
        return LibraryLoss(LEFT, why=UNCLEAR)
    if by_call or model is None:
        return LibraryLoss(MEAN, by_call)
    if (terms and terms[0].sum and terms[0].weight >= 1) or _is_summed_ctc(model):
        return LibraryLoss(LEFT, why="it is a sum over its batch")
    # A fused graph, an engine's own nodes and activation offloading all hide the cross-entropy.
    if loss.numel() == 1 and any(graph.kind(term.node).startswith("NllLoss") for term in terms):
        return LibraryLoss(MEAN, _targets_in_graph(model, batch, terms))
    logits, labels = field(made.outputs, "logits"), batch.labels if batch else None
    by_token = logits is not None and labels is not None and logits.dim() == labels.dim() + 1
    return LibraryLoss(MEAN, {"shifted": SHIFTED, "in place": LABELS}.get(by_token and models.token_loss(model)))  # type: ignore[arg-type]


def uses_count(call: Call) -> bool | None:
    """Whether a library's loss function divided by the count; None if that is not known, or it is not a library's."""
    name = getattr(call.function, "__name__", "")
    if call.model is None and name == LIGER_LOSS:
        return call.given is not None
    if call.model is None or not inspect.isfunction(call.function) or not functions.is_upstream(call.function):
        return None
    if call.given is None:
        return False
    if name == "ForSequenceClassificationLoss" and not code.reads(call.function, COUNT):
        return bool(call.model.config.problem_type == "single_label_classification")
    if name in _TOKEN_LOSSES or {COUNT, "fixed_cross_entropy"} & code.words(call.function):
        return True
    return None if code.reads(call.function, COUNT, through_keywords=True) else False


def _names_count(model: Module) -> bool:
    """Whether a `forward` in the model, or a function that it calls, could scale a loss by the window."""
    parts = [part for part in models.pretrained_parts(model) if "labels" in functions.names(part.forward)]
    helpers = (one for part in parts for one in code.with_helpers(part.forward, type(part)))
    own = (
        helper for helper in helpers if functions.package_of(helper) != "liger_kernel"
    )  # its loss is a recorded call
    return any(word == COUNT or "accumulation" in word for one in own for word in code.words(one))


def _is_divided_by(terms: list[graph.Term], count: Any) -> bool:
    number = float(torch.as_tensor(count).flatten()[0])
    return any(math.isclose(scalar * number, 1, rel_tol=1e-6) for term in terms[:1] for scalar in term.scalars)


def _scores_inline(model: Module) -> bool:
    """Whether a loss that no recorded function made is upstream's: not an assigned module's, nor an early Liger's."""
    parts = models.pretrained_parts(model)
    assigned = any("loss_function" in part._modules and source.loss_forward(type(part)) for part in parts)
    return functions.is_upstream(model.forward) and not assigned


def _adds_a_mean(model: Module, outputs: object) -> bool:
    added = {name for part in models.pretrained_parts(model) for name in functions.names(part.forward)} & _ADDED
    return bool(added) and not (added == {"aux_loss"} and isinstance(outputs, dict) and outputs.get("aux_loss") is None)


def _is_summed_ctc(model: Module) -> bool:
    return "ctc_loss_reduction" in code.words(model.forward) and model.config.ctc_loss_reduction == "sum"


def _targets_in_graph(model: Module | None, batch: Batch | None, terms: list[graph.Term]) -> Targets | None:
    """Those of the loss's one cross-entropy, if it has one without class weights."""
    nodes = [term.node for term in terms if graph.kind(term.node).startswith("NllLoss")]
    target = graph.saved(nodes[0], "target") if len(nodes) == 1 and nodes[0]._saved_reduction else None
    if target is None or model is None or batch is None or graph.saved(nodes[0], "weight") is not None:
        return None
    # Some models drop the padding first, and then the number of positions says nothing.
    targets = _by_positions(target.reshape(-1), batch) or (SHIFTED if models.token_loss(model) == "shifted" else None)
    ignored = (nodes[0]._saved_ignore_index + 2**63) % 2**64 - 2**63  # some releases of torch give it back unsigned
    return targets and Targets(targets.kind, ignored)


def _targets_of(call: Call, batch: Batch, own_forward: bool) -> Targets | None:
    name = call.function.__name__
    if call.model is None:
        return SHIFTED if batch.shift_labels is None else PRESHIFTED
    if name == "ForSequenceClassificationLoss":
        return LABELS if call.model.config.problem_type == "single_label_classification" else None
    if name in _TOKEN_LOSSES[:2] and call.shift_labels is not None:
        return PRESHIFTED if batch.shift_labels is not None else _by_positions(call.shift_labels, batch)
    if name not in _TOKEN_LOSSES or not isinstance(call.labels, torch.Tensor):
        return None
    if name == "ForCausalLMLoss":
        return _by_positions(call.labels[..., 1:], batch)
    # Upstream's forward may have shifted the labels itself, and dropped the ignored positions.
    return SHIFTED if not own_forward and models.token_loss(call.model) == "shifted" else LABELS


def _by_positions(scored: Tensor, batch: Batch) -> Targets | None:
    """The labels that a loss over these positions scores. More positions than labels means an ignored prefix."""
    labels: Tensor = batch.labels
    if labels.dim() > 1 and scored.dim() == labels.dim():
        labels = labels[: len(scored)]  # a replica has only some of the rows
    if scored.numel() >= labels.numel():
        return LABELS
    return SHIFTED if scored.numel() == labels[..., 1:].numel() else None
