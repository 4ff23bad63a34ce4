"""All that the watch has of a loop's first steps. An invariant is a function of this."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from compatfix.training.runs.loop import Loop
from compatfix.training.watch.rows import Row, Text

if TYPE_CHECKING:  # it imports torch, which `apply()` must not
    from compatfix.training.watch.sample import StepSample


class Breach(NamedTuple):
    """The three lines of a warning. If the set-up can be `deliberate`, that gives an example."""

    wrong: str
    cost: str
    remedy: str
    deliberate: str = ""

    def warning(self, name: str) -> str:
        """As it is logged."""
        silence = f' If deliberate ({self.deliberate}): compatfix.apply(exclude=["{name}"])' if self.deliberate else ""
        return f"{name}: {self.wrong}.\n  {self.cost}.{silence}\n  {self.remedy}."


class NotRun(Exception):
    """A check does not apply, or lacks what it needs. The message says which."""


def need(condition: object, otherwise: str) -> None:
    """End a check as not run, unless the condition holds."""
    if not condition:
        raise NotRun(otherwise)


@dataclass
class Seen:
    """`ranks` has a note from each of some ranks, if any: its `batches`, and a fingerprint of its `weights`."""

    loop: Loop
    steps: list[StepSample] = field(default_factory=list)  # that were really taken, at a rate above zero
    rows: list[Row] = field(default_factory=list)
    batches: list[str] = field(default_factory=list)  # a digest of each micro-batch; empty where there is none
    ranks: list[dict[str, Any]] = field(default_factory=list)
    text: Text = field(default_factory=Text)
    fused_head: bool = False  # the model was asked for TRL's fused loss

    def examples(self) -> list[Row]:
        """The rows, for a check that needs some."""
        need(self.rows, "the model was not given input_ids of shape (batch, length)")
        return self.rows

    def with_tokenizer(self) -> Text:
        """`text`, for a check that needs to know the special tokens."""
        self.examples()
        need(self.text.is_transformers, "the model is not one of transformers'")
        need(self.text.has_tokenizer, "neither the trainer nor its collator has a tokenizer")
        return self.text

    def labelled(self) -> list[Row]:
        """The rows with labels, for a check that needs to know how the loss reads them."""
        rows = [row for row in self.examples() if row.labels]
        need(rows, "the model was given no labels for its tokens")
        need(self.text.scores, "compatfix does not know how this loss reads the labels")
        return rows

    def next_token(self) -> list[Row]:
        """The same, where the loss shifts the labels."""
        rows = [row for row in self.labelled() if len(row.labels) == len(row.ids)]
        need(rows and self.text.causal, "the loss does not predict the next token")
        return rows

    def with_gradients(self) -> list[StepSample]:
        """The steps, for a check of the weights or their gradients."""
        need(self.steps, "no optimizer step was taken")
        need(self.loop.optimizers == 1, "the loop has several optimizers")
        read = any(step.values or step.idle or step.with_gradient for step in self.steps)
        need(read, "this engine's tensors cannot be read")
        return self.steps

    def by_hand(self) -> list[StepSample]:
        """The steps, for a check of what Trainer does itself."""
        need(self.loop.name != "Trainer", "it is for hand-written loops")
        need(len(self.steps) > 1, "it needs two optimizer steps")
        return self.steps
