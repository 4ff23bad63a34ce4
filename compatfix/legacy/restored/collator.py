"""TRL's collator that trains on the answers only."""

from __future__ import annotations

import warnings
from typing import Any

import transformers

from compatfix.errors import OldArgumentError


def _places(row: list[int], marker: list[int]) -> list[int]:
    return [at for at, token in enumerate(row) if token == marker[0] and row[at : at + len(marker)] == marker]


class DataCollatorForCompletionOnlyLM(transformers.DataCollatorForLanguageModeling):
    """Keeps the labels after the last `response_template`; with an `instruction_template`, those of every answer."""

    def __init__(
        self,
        response_template: str | list[int],
        instruction_template: str | list[int] | None = None,
        *args: Any,
        mlm: bool = False,
        ignore_index: int = -100,
        padding_free: bool = False,
        **kwargs: Any,
    ) -> None:
        if padding_free:
            raise OldArgumentError(
                'padding_free=True needs "trl<0.20.0" in this collator. Use SFTConfig(padding_free=True).'
            )
        super().__init__(*args, mlm=mlm, **kwargs)
        self.response_template, self.instruction_template = response_template, instruction_template
        self.response_token_ids = self._ids(response_template)
        self.instruction_token_ids = self._ids(instruction_template)
        self.ignore_index = ignore_index

    def _ids(self, template: Any) -> Any:
        return self.tokenizer.encode(template, add_special_tokens=False) if isinstance(template, str) else template

    def _unlearned(self, labels: list[int]) -> list[tuple[int, int | None]] | None:
        """The stretches of a row to mask, or None if it lacks a template."""
        answers = [at + len(self.response_token_ids) for at in _places(labels, list(self.response_token_ids))]
        if self.instruction_template is None:
            return [(0, answers[-1])] if answers else None
        questions = _places(labels, list(self.instruction_token_ids))
        if not answers or not questions:
            return None
        starts = [0, *(questions if questions[0] > answers[0] else questions[1:])]
        unanswered = [(starts[-1], None)] if len(starts) > len(answers) else []
        return [*zip(starts, answers), *unanswered]

    def torch_call(self, examples: list[Any]) -> Any:
        """The batch for language modelling, with all but the answers masked."""
        batch = super().torch_call(examples)
        for labels in batch["labels"]:
            stretches = self._unlearned(labels.tolist())
            if stretches is None:
                warnings.warn(
                    "A row lacks the collator's template, or was cut before it, and is ignored.", stacklevel=2
                )
            for start, end in stretches or [(0, None)]:
                labels[start:end] = self.ignore_index
        return batch
