"""What a library's loss is: divided by the window's count, a micro-batch's mean, or a sum; and over which targets."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import NamedTuple

import torch

from compatfix.runtime import functions, models
from compatfix.runtime.protocols import Module, Tensor
from compatfix.scaling import COUNT, graph
from compatfix.scaling.observer import ADDED_LOSSES, Call, Source
from compatfix.scaling.recorder import LIGER_LOSS
from compatfix.scaling.window import LABELS, PRESHIFTED, SHIFTED, Batch, Targets, field

COUNTED, MEAN, SUM = "counted", "mean", "sum"
_TOKEN_LOSSES = ("ForCausalLMLoss", "ForMaskedLMLoss", "ForTokenClassification")


class LibraryLoss(NamedTuple):
    """`targets` is None where they are not the batch's labels. `added` says that a mean was added to a counted loss."""

    kind: str
    targets: Targets | None = None
    added: bool = False


def read(loss: Tensor, source: Source, batch: Batch | None) -> LibraryLoss | None:
    """None if that is not known. `batch` is the micro-batch, if the library was given its labels unchanged."""
    if source.smoothing is not None:
        targets = SHIFTED if source.smoothing.get("shift_labels") else LABELS
        return LibraryLoss(MEAN if source.smoothing.get(COUNT) is None else COUNTED, targets if batch else None)
    calls, model = source.calls, source.model
    uses = {uses_count(call) for call in calls}
    if None in uses or (model is not None and not calls and not _scores_inline(model)):
        return None
    # DataParallel's replicas make one call each.
    one_loss = batch is not None and 0 < len(calls) <= loss.numel()
    found = _targets_of(calls[0], batch, own_forward=model is None) if batch and one_loss else None
    if True in uses:
        return LibraryLoss(
            COUNTED, found, model is not None and len(calls) == 1 and _adds_a_mean(model, source.outputs)
        )
    if found is not None or model is None:
        return LibraryLoss(MEAN, found)
    terms = graph.terms(loss) if loss.numel() == 1 else None
    if _is_summed_ctc(model) or (terms and graph.is_sum(terms)):
        return LibraryLoss(SUM)
    if batch is None:
        return LibraryLoss(MEAN)
    if entropy := graph.mean_cross_entropy(terms or []):
        return LibraryLoss(MEAN, _targets_in_graph(model, batch, *entropy))
    # A fused graph, an engine's own nodes and activation offloading all hide the cross-entropy.
    hidden = not terms or not any(term.kind.startswith("NllLoss") for term in terms)
    return LibraryLoss(MEAN, _targets_in_source(model, source.outputs, batch) if hidden else None)


def uses_count(call: Call) -> bool | None:
    """Whether a library's loss function divided by the count; None if that is not known, or it is not a library's."""
    name = getattr(call.function, "__name__", "")
    if call.model is None and name == LIGER_LOSS:
        return call.count is not None
    if call.model is None or not inspect.isfunction(call.function) or not functions.is_upstream(call.function):
        return None
    if call.count is None:
        return False
    if name == "ForSequenceClassificationLoss":
        return bool(call.model.config.problem_type == "single_label_classification")
    shared = name in _TOKEN_LOSSES or functions.mentions(call.function, "fixed_cross_entropy")
    if shared or COUNT in functions.names(call.function):
        return True
    return None if functions.reads(call.function, COUNT, through_keywords=True) else False


def _scores_inline(model: Module) -> bool:
    """Whether a loss that no recorded function made is upstream's: not an assigned module's, nor an early Liger's."""
    assigned = any(
        "loss_function" in part._modules and functions.loss_forward(type(part))
        for part in models.pretrained_parts(model)
    )
    return functions.is_upstream(model.forward) and not assigned


def _adds_a_mean(model: Module, outputs: object) -> bool:
    names = {name for part in models.pretrained_parts(model) for name in functions.names(part.forward)}
    added = names.intersection(ADDED_LOSSES)
    return bool(added) and not (
        added == {"aux_loss"} and isinstance(outputs, Mapping) and outputs.get("aux_loss") is None
    )


def _is_summed_ctc(model: Module) -> bool:
    return functions.mentions(model.forward, "ctc_loss_reduction") and model.config.ctc_loss_reduction == "sum"


def _targets_in_graph(model: Module, batch: Batch, target: Tensor, ignored: int) -> Targets | None:
    # Some models drop the padding first, and then the number of positions says nothing.
    targets = _by_positions(target.reshape(-1), batch) or (SHIFTED if models.token_loss(model) == "shifted" else None)
    return targets and Targets(targets.kind, ignored)


def _targets_in_source(model: Module, outputs: object, batch: Batch) -> Targets | None:
    logits = field(outputs, "logits")
    if logits is None or batch.labels is None or logits.dim() != batch.labels.dim() + 1:
        return None
    return {"shifted": SHIFTED, "in place": LABELS, None: None}[models.token_loss(model)]


def _targets_of(call: Call, batch: Batch, own_forward: bool) -> Targets | None:
    name = call.function.__name__
    if call.model is None:
        return SHIFTED if batch.shift_labels is None else PRESHIFTED
    if name == "ForSequenceClassificationLoss":
        return LABELS if call.model.config.problem_type == "single_label_classification" else None
    if name not in _TOKEN_LOSSES:
        return None
    if call.shift_labels is not None and name != "ForTokenClassification":
        return PRESHIFTED if batch.shift_labels is not None else _by_positions(call.shift_labels, batch)
    if not isinstance(call.labels, torch.Tensor):
        return None
    if name == "ForCausalLMLoss":
        return _by_positions(call.labels[..., 1:], batch)
    if own_forward:
        return LABELS
    return SHIFTED if models.token_loss(call.model) == "shifted" else LABELS  # it may have dropped ignored positions


def _by_positions(scored: Tensor, batch: Batch) -> Targets | None:
    """The labels that a loss over these positions scores. More positions than labels means an ignored prefix."""
    labels: Tensor = batch.labels
    if labels.dim() > 1 and scored.dim() == labels.dim():
        labels = labels[: len(scored)]  # a replica has only some of the rows
    if scored.numel() >= labels.numel():
        return LABELS
    return SHIFTED if scored.numel() == labels[..., 1:].numel() else None
