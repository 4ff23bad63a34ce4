"""Count the reads of a dataset that ordering it by length takes, and look for progress where each is needed."""

from __future__ import annotations

import contextlib
import importlib.util
import io
from typing import Any
from unittest import mock

from compatfix.probes import Finding, any_of
from compatfix.probes.kit import data, scoring, training

_EXAMPLES = 40


def _too_many_reads(**more_columns: list[int]) -> str | None:
    import datasets

    examples = datasets.Dataset.from_dict({"input_ids": [[4] * (1 + i % 7) for i in range(_EXAMPLES)], **more_columns})
    trainer = training.trainer_for(scoring.Echo(), examples, **scoring.by_length())
    module = datasets.arrow_dataset
    with mock.patch.object(module, "format_table", wraps=module.format_table) as reads:
        list(trainer._get_train_sampler())
    return f"{reads.call_count} reads to order {_EXAMPLES} examples" if reads.call_count >= _EXAMPLES else None


def _silence() -> str | None:
    screen, shown = io.StringIO(), []

    class Examples(list[Any]):
        def __iter__(self) -> Any:
            for example in super().__iter__():
                shown.append(f"/{_EXAMPLES}" in screen.getvalue())
                yield example

    options = {"max_steps": 1, "disable_tqdm": False, **scoring.by_length()}
    with contextlib.redirect_stderr(screen), contextlib.redirect_stdout(screen):
        training.trainer_for(scoring.Echo(), Examples(data.tokens(_EXAMPLES)), **options).train()
    return None if shown[_EXAMPLES - 1] else f"{_EXAMPLES} examples are measured with no progress bar"


def probe() -> Finding:
    found = {"a list": _silence()}
    if importlib.util.find_spec("datasets"):
        found["without a length column"] = _too_many_reads()
        found["with a length column"] = _too_many_reads(length=list(range(_EXAMPLES)))
    return any_of(found, "examples are read one at a time only where they must be, and with a progress bar")
