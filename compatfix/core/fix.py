"""The record of one bug and its fix."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from compatfix.core.versions import Span, Stack

# What a user loses, worst first.
SEVERITIES = {
    "lost-work": "weights are not restored, or ranks are not in sync",
    "wrong-training": "the gradient points the wrong way",
    "wrong-scale": (
        "loss and gradient are off by a factor: the logs and gradient clipping are always affected, the weights "
        "little under AdamW with clipping and badly under SGD"
    ),
    "crash": "the run stops with an error",
    "waste": "time or memory is lost",
}

# Whom a record concerns.
FAULT = "fault"  # every user of the release
OLD_CODE = "old-code"  # only code that was written for an earlier release
NEW_CODE = "new-code"  # only code that was written for a later release
CLASH = "clash"  # packages that install together and then crash
SERVICE = "service"  # not a bug, but what compatfix adds to every run; doctor leaves it out
CHOICE = "choice"  # a changed default or a matter of taste: doctor reports it without failing, and nothing is patched


# Events for a hook's `when`: the import of a module, the first call of a function, or a subclass from outside.
TRAINING = (
    "transformers.trainer:Trainer.__init__",
    "transformers.trainer:Trainer.train",  # of one that was unpickled
    "accelerate.accelerator:Accelerator.__init__",
    "accelerate.data_loader:prepare_data_loader",
    "accelerate.data_loader:skip_first_batches",
)
OWN_MODEL = ("transformers.modeling_utils:PreTrainedModel",)
WITH_TRAINER = ("transformers.trainer",)  # for a patch that must be there before any Trainer is made


class Hook(NamedTuple):
    """A patch, and the module whose import it waits for. With `when`, it also waits for one of those events.

    A hook that several fixes list is installed once, and has a `name`.
    """

    module: str
    patch: Callable[[Any, Any], None]  # given a Patcher, and the module
    name: str = ""
    when: tuple[str, ...] = ()

    @property
    def events(self) -> tuple[str, ...]:
        """A patch of Trainer waits for TRAINING, unless it says otherwise."""
        return self.when or (TRAINING if self.module == "transformers.trainer" else ())


class Fix(NamedTuple):
    """One bug. Doctor, `explain`, the docs and the test matrix all read this record.

    `affects` lists alternatives, each a span for every package that must match. The fix counts as applied once
    its first hook is installed. Where no patch is sound (there are no hooks, or the stack matches `beyond_repair`),
    `advice` says what to do instead. `only_if` names the model or option that the bug needs, to follow "only if".
    `bites_if` lists the ways in which a run is hurt, each the names from `doctor.circumstances` that must all hold.
    `errors` are parts of the bug's messages, without quotation marks, by which `explain` knows a pasted error.
    """

    id: str
    severity: str
    summary: str
    symptom: str
    remedy: str
    upstream: str
    affects: tuple[Mapping[str, Span], ...]
    hooks: tuple[Hook, ...]
    requires: tuple[str, ...] = ()
    kind: str = FAULT
    beyond_repair: Mapping[str, Span] | None = None
    advice: str = ""
    stand_in: str = ""
    changes_numbers: bool = False
    only_if: str = ""
    bites_if: Sequence[list[str]] = ()
    errors: Sequence[str] = ()

    def affected(self, stack: Stack) -> bool | None:
        """Whether the stack has the bug, or None if its versions do not tell."""
        verdicts = [_matches(spans, stack) for spans in self.affects]
        return True if True in verdicts else None if None in verdicts else False

    def mends(self, stack: Stack) -> bool:
        """Whether there is a sound patch for this stack."""
        return bool(self.hooks) and not (self.beyond_repair and _matches(self.beyond_repair, stack))

    @property
    def packages(self) -> list[str]:
        """The packages whose versions decide whether a stack is affected."""
        return list(dict.fromkeys(package for spans in self.affects for package in spans))

    def releases(self) -> str:
        """The affected releases, in words."""
        return "; ".join(" with ".join(span.describe(name) for name, span in spans.items()) for spans in self.affects)


def _matches(spans: Mapping[str, Span], stack: Stack) -> bool | None:
    verdicts = [span.covers(stack.get(package)) for package, span in spans.items()]
    return False if False in verdicts else None if None in verdicts else True


def issue(number: int) -> str:
    """The address of a transformers issue."""
    return f"https://github.com/huggingface/transformers/issues/{number}"


def source(package: str, version: str, path: str) -> str:
    """The address of a file in an upstream release, for a bug without a known report."""
    folder = package if package == "trl" else f"src/{package}"
    return f"https://github.com/huggingface/{package}/blob/v{version}/{folder}/{path}"
