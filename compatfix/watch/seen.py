"""All that the watch has of a loop's first steps. An invariant is a function of this."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from compatfix.runs.loop import Loop
from compatfix.watch.rows import Row, Text
from compatfix.watch.sample import StepSample


@dataclass
class Seen:
    """`ranks` has a note from each of some ranks, if any: its `batches`, and a fingerprint of its `weights`."""

    loop: Loop
    steps: list[StepSample] = field(default_factory=list)  # that were really taken, at a rate above zero
    rows: list[Row] = field(default_factory=list)
    batches: list[str] = field(default_factory=list)  # a digest of each micro-batch; empty where there is none
    ranks: list[dict[str, Any]] = field(default_factory=list)
    text: Text = field(default_factory=Text)

    @property
    def scored(self) -> list[Row]:
        """The rows with a label for each token, which the model's own loss scores."""
        return [row for row in self.rows if len(row.labels) == len(row.ids)] if self.text.scores else []
