"""What a loss that came out of the model is: divided by the window's count, a micro-batch mean, or unknown."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from compatfix.runtime import functions, models
from compatfix.scaling import COUNT, graph
from compatfix.scaling.window import IGNORED, LABELS, PRESHIFTED, ROWS, SHIFTED, Batch, Targets, field
from compatfix.scaling.witness import Call, Witness

COUNTED, MEAN, SUM, UNKNOWN = "counted", "mean", "sum", "unknown"

_ADDED_LOSSES = ("aux_loss", "z_loss")  # micro-batch means that upstream adds to a counted loss
_FORMS = 4096  # remembered at most
_TOKEN_LOSSES = ("ForCausalLMLoss", "ForMaskedLMLoss", "ForTokenClassification")


class Reading:
    """A loss and what is known of it.

    `targets` is None where they are not known. `ranks` is what Trainer has multiplied the loss by. `main` is set
    where a router's loss was added: it is the counted part, without that factor.
    """

    __slots__ = ("_version", "kind", "loss", "main", "ranks", "targets")

    def __init__(self, loss: Any, kind: str, targets: Targets | None = None, ranks: int = 1, main: Any = None) -> None:
        self.loss, self.kind, self.targets, self.ranks, self.main = loss, kind, targets, ranks, main
        self._version = _version(loss)

    def is_of(self, loss: Any) -> bool:
        """Whether this is the same loss, not changed since."""
        return loss is self.loss and _version(loss) == self._version


def _version(loss: Any) -> int:
    try:
        return loss._version  # type: ignore[no-any-return]
    except (AttributeError, RuntimeError):  # not a tensor, or one from inference mode
        return 0


class Reader:
    """Reads the losses of one model."""

    def __init__(self, model: Any) -> None:
        self.model = models.unwrap(model)
        parts = models.pretrained_parts(self.model)
        scoring = [part for part in parts if "labels" in _names(part.forward)]
        self.upstream = all(map(models.computes_upstreams_loss, (self.model, *scoring)))
        self._added = {name for part in scoring for name in _names(part.forward) if name in _ADDED_LOSSES}
        self.witness = Witness(parts, copies=bool(self._added) or not self.upstream)
        self._any_keyword = functions.takes_any_keyword(self.model.forward)
        self._known: dict[Any, tuple[str, Targets | None]] = {}
        self._shifting: dict[int, bool] = {}

    def read(self, loss: Any, outputs: Any, batch: Batch | None, count: Any, ranks: int, opted_out: bool) -> Reading:
        """Read the loss of a forward pass that was given `count`. `batch` is None if its labels were replaced."""
        seen = self.witness.seen
        # One of upstream's models does the same for the same inputs, so it is read once for each form of them.
        form = None
        if self.upstream and not self.witness.copies and not self.witness.saw_module and batch is not None:
            form = (batch.labels.shape, batch.labels.dtype, count is None, len(seen), id(seen[0][0]) if seen else None)
            if known := self._known.get(form):
                return Reading(loss, *known, ranks)
        reading = self._read(loss, outputs, batch, count, ranks, opted_out)
        if (
            form
            and reading.kind != UNKNOWN
            and len(self._known) < _FORMS
            and all(map(_is_upstreams, self.witness.calls()))
        ):
            self._known[form] = reading.kind, reading.targets
        return reading

    def _read(self, loss: Any, outputs: Any, batch: Batch | None, count: Any, ranks: int, opted_out: bool) -> Reading:
        calls = self.witness.calls()
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            return Reading(loss, UNKNOWN)
        if calls and all(map(_is_upstreams, calls)):
            if self.upstream or self._hands_back(calls, loss, ranks):
                return self._read_calls(calls, loss, outputs, batch, ranks)
        elif self.upstream and not calls and not self.witness.saw_module:
            return self._read_mean(loss, outputs, batch, ranks)
        if graph.count_factors(loss, count) is not None:
            return Reading(loss, UNKNOWN, ranks=ranks)
        takes_count = self._any_keyword or count is not None
        if opted_out or not takes_count or self._assigned_loss_is_a_mean(calls, count):
            return self._read_mean(loss, outputs, batch, ranks)
        return Reading(loss, UNKNOWN, ranks=ranks)

    def _hands_back(self, calls: list[Call], loss: Any, ranks: int) -> bool:
        """Whether a user's `forward` returned upstream's loss as it was. A fused graph hides changes in place."""
        found = graph.terms(loss) if len(calls) == 1 else None
        if found is None:
            return (
                len(calls) == 1 and loss is calls[0].handed and (not loss.requires_grad or calls[0].divisor is not None)
            )
        stock = graph.terms(calls[0].loss) or []
        scaling = [[one for one in term.factors if graph.on_host(one) not in (1, ranks)] for term in found + stock]
        found_nodes, stock_nodes = ([(term.node, len(term.divisors)) for term in terms] for terms in (found, stock))
        return not any(scaling) and found_nodes == stock_nodes

    def _assigned_loss_is_a_mean(self, calls: list[Call], count: Any) -> bool:
        module = self.model._modules.get("loss_function")
        if module is not None and (calls or self.witness.saw_module):
            return count is None or not functions.reads(module.forward, COUNT)
        return False

    def _read_calls(self, calls: list[Call], loss: Any, outputs: Any, batch: Batch | None, ranks: int) -> Reading:
        uses = {_uses_count(call) for call in calls}
        if None in uses:
            return Reading(loss, UNKNOWN, ranks=ranks)
        targets = self._targets_of(calls[0], batch) if len(calls) == 1 and batch else None
        if True not in uses:
            return self._read_mean(loss, outputs, batch, ranks, targets)
        no_router = self._added == {"aux_loss"} and isinstance(outputs, Mapping) and outputs.get("aux_loss") is None
        added = len(calls) == 1 and self._added and not no_router
        return Reading(loss, COUNTED, targets, ranks, calls[0].loss if added else None)

    def _read_mean(
        self, loss: Any, outputs: Any, batch: Batch | None, ranks: int, targets: Targets | None = None
    ) -> Reading:
        if targets is not None:
            return Reading(loss, MEAN, targets, ranks)
        found = graph.terms(loss)
        if self.upstream and (self._is_summed_ctc() or (found and graph.is_sum(found))):
            return Reading(loss, SUM, ranks=ranks)
        if batch is not None and found is not None:
            targets = self._targets_in_graph(found, batch)
        elif batch is not None and self.upstream:
            targets = self._targets_in_source(outputs, batch)
        return Reading(loss, MEAN, targets or ROWS, ranks)

    def _is_summed_ctc(self) -> bool:
        return (
            functions.mentions(self.model.forward, "ctc_loss_reduction")
            and self.model.config.ctc_loss_reduction == "sum"
        )

    def _targets_in_graph(self, found: list[graph.Term], batch: Batch) -> Targets | None:
        entropy = graph.mean_cross_entropy(found)
        if entropy is None:
            return None
        target, class_weights, ignored = entropy
        targets: Targets | None
        if batch.is_viewed_by(target):
            targets = LABELS
        elif self.upstream and not self.witness.saw_module and not self.witness.seen:
            # Some models drop the padding first, and then the number of positions says nothing.
            targets = _by_positions(target.numel(), batch) or (SHIFTED if self._shifts(self.model) else None)
        else:  # a user's code can do anything to a copy of the labels
            functions = (self.model.forward, getattr(self.model._modules.get("loss_function"), "forward", None))
            shifted = target.numel() == _less_first(batch.labels) and any(map(models.shifts_labels, functions))
            targets = SHIFTED if shifted else None
        if targets is None or (class_weights is None and ignored == IGNORED):
            return targets
        return Targets(targets.kind, class_weights, ignored)

    def _shifts(self, model: Any) -> bool:
        if id(model) not in self._shifting:
            self._shifting[id(model)] = models.token_loss(model) == "shifted"
        return self._shifting[id(model)]

    def _targets_in_source(self, outputs: Any, batch: Batch) -> Targets | None:
        logits = field(outputs, "logits")
        if logits is None or logits.dim() != batch.labels.dim() + 1:
            return None
        return {"shifted": SHIFTED, "in place": LABELS, None: None}[models.token_loss(self.model)]

    def _targets_of(self, call: Call, batch: Batch) -> Targets | None:
        name = call.function.__name__
        if name == "ForSequenceClassificationLoss":
            return LABELS if call.owner.config.problem_type == "single_label_classification" else ROWS
        if name not in _TOKEN_LOSSES:
            return None
        if call.shift_labels is not None and name != "ForTokenClassification":
            return PRESHIFTED if batch.shift_labels is not None else _by_positions(call.shift_labels.numel(), batch)
        if not isinstance(call.labels, torch.Tensor):
            return None
        if name == "ForCausalLMLoss":
            return _by_positions(_less_first(call.labels), batch)
        if functions.is_upstream(call.owner.forward):  # it may have dropped the ignored positions first
            return SHIFTED if self._shifts(call.owner) else LABELS
        return _by_positions(call.labels.numel(), batch)


def _is_upstreams(call: Call) -> bool:
    return inspect.isfunction(call.function) and functions.is_upstream(call.function)


def _names(function: Any) -> tuple[str, ...]:
    inner = functions.innermost(function)
    return () if inner is None else inner.__code__.co_varnames


def _uses_count(call: Call) -> bool | None:
    """Whether one of upstream's loss functions divided by the count; None if that is not known."""
    name = call.function.__name__
    if call.divisor is None:
        return False
    if name == "ForSequenceClassificationLoss":
        return bool(call.owner.config.problem_type == "single_label_classification")
    if (
        name in _TOKEN_LOSSES
        or functions.mentions(call.function, "fixed_cross_entropy")
        or COUNT in _names(call.function)
    ):
        return True
    return None if functions.reads(call.function, COUNT) else False


def _less_first(labels: Any) -> int:
    return int(labels.numel() - labels.shape[:-1].numel())


def _by_positions(positions: int, batch: Batch) -> Targets | None:
    """The labels that a loss over so many positions scores. More positions than labels means an ignored prefix."""
    if positions >= batch.labels.numel():
        return LABELS
    return SHIFTED if positions == _less_first(batch.labels) else None
