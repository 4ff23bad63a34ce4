"""A circumstance, and the questions that several of them ask of a run. None means that its folder cannot tell."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Optional

from compatfix.doctor.folders.run import SavedRun
from compatfix.source.documents import table

Answer = Optional[bool]


CAUSAL = ("ForCausalLM", "LMHeadModel")


BY_TOKEN = (*CAUSAL, "ForMaskedLM", "ForConditionalGeneration", "ForTokenClassification", "EncoderDecoderModel")


class Circumstance(NamedTuple):
    """`words` follow "only if". `look` says where the user finds what the folder does not show."""

    words: str
    test: Callable[[SavedRun, str], Answer] = lambda run, version: None
    look: str = "your script"


def every(answers: Iterable[Answer]) -> Answer:
    """Whether all hold."""
    found = set(answers)
    return False if False in found else None if None in found else True


def agreed(answers: Iterable[Answer]) -> Answer:
    """The answer, if all the possibilities give the same."""
    found = set(answers)
    return found.pop() if len(found) == 1 else None


def negated(answer: Answer) -> Answer:
    return None if answer is None else not answer


def at_most(answer: Answer) -> Answer:
    """For what the folder can rule out, but never confirm."""
    return False if answer is False else None


def above_one(count: int | None) -> Answer:
    return None if count is None else count > 1


def uses(*names: str) -> Callable[[SavedRun, str], Answer]:
    return lambda run, _: run.uses(*names)


def configs(run: SavedRun) -> list[dict[str, Any]]:
    return [run.folder.config, *(table(value) for key, value in run.folder.config.items() if key.endswith("_config"))]


def in_config(run: SavedRun, *keys: str) -> Answer:
    return any(config.get(key) for config in configs(run) for key in keys) if run.folder.config else None


def resumed(run: SavedRun, _: str) -> Answer:
    if isinstance(recorded := run.part.get("resumed"), bool):
        return recorded
    if run.history.resumed_at is not None and run.is_last:
        return run.history.resumed_at > 0
    if run.uses("resume_from_checkpoint"):
        return True
    return False if run.option("save_strategy") == "no" else None  # train(resume_from_checkpoint=) leaves no mark


def several_epochs(run: SavedRun, _: str) -> Answer:
    return None if run.history.epoch is None else run.history.epoch > 1


def uneven(run: SavedRun, _: str) -> Answer:
    if run.accumulation in (None, 1):
        return above_one(run.accumulation)
    batches = run.history.batches(run.accumulation or 1)
    return None if batches is None else batches % (run.accumulation or 1) > 0


def grouped(run: SavedRun, _: str) -> Answer:
    return run.option("train_sampling_strategy") == "group_by_length" or run.uses("group_by_length")


DATA, LOG, CODE = "your data", "the run's output", "the model's code"


CHECK = "`compatfix run --check` on the script"
