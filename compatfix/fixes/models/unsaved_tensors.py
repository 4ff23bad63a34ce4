"""Compares what Trainer has written with what the run has changed.

What an adapter's file can hold, `adapter-omissions` has added by then. For the rest no file has a place: loading reads
no non-persistent buffer, and a state dict that the user's code has filtered is the user's choice.
"""

from __future__ import annotations

from weakref import WeakKeyDictionary

from compatfix.core import gate, messages, models, tensors
from compatfix.core.calls import CONTRADICTS, Call
from compatfix.core.fix import SERVICE, Fix
from compatfix.core.protocols import Module, Trainer
from compatfix.core.tensors import Held, Sample
from compatfix.core.versions import Span
from compatfix.files.formats import weight_files
from compatfix.training import runs

_ID = "unsaved-tensors"
_RECOMPUTED = ("cache", "inv_freq")  # parts of the names of tables that `forward` makes again when it needs to

# By module: its tensors when it was first trained.
_at_start: WeakKeyDictionary[Module, dict[str, Sample | None]] = WeakKeyDictionary()


def _may_be_state(held: Held) -> bool:
    upstreams = type(held.module).__module__.startswith(("transformers.", "peft."))
    return held.is_persistent or not (upstreams or any(part in held.name for part in _RECOMPUTED))


def _tensors(trainer: Trainer) -> list[Held]:
    model = models.without_torch_wrappers(trainer.model)
    adapted = hasattr(model, "peft_config")
    return [entry for entry in tensors.held(model) if _may_be_state(entry) and not (adapted and entry.is_persistent)]


def _start(run: runs.Run) -> None:
    if run.trainer.args.should_save:
        for held in _tensors(run.trainer):
            if held.name not in _at_start.setdefault(held.module, {}):
                _at_start[held.module][held.name] = Sample.of(held.tensor, held.module)


def _changed(held: Held) -> bool:
    before = _at_start.get(held.module, {}).get(held.name)
    # A buffer that has grown is a table, not something learned.
    return (
        before is not None and before.shape == held.tensor.shape and before.became(Sample.of(held.tensor, held.module))
    )


def _absent(held: list[Held], written: dict[str, int]) -> list[Held]:
    """The persistent tensors that are in the files under none of their names."""
    written = {name.replace("_orig_mod.", ""): size for name, size in written.items()}
    paths = {entry.path.replace("_orig_mod.", ""): entry for entry in held if entry.is_persistent}
    found = {id(one.tensor) for path, one in paths.items() if path in written}
    absent = {id(one.tensor): one for one in paths.values() if id(one.tensor) not in found}
    # Saving may rename, split or join tensors. That keeps the number of their values.
    renamed = sum(size for name, size in written.items() if name not in paths)
    if not renamed:
        return list(absent.values())
    lacking = sum(one.tensor.numel() for one in absent.values()) - renamed
    return [one for one in absent.values() if one.tensor.numel() == lacking]


def _compare(call: Call) -> None:
    if _at_start and (trainer := call.instance).args.should_save:
        held, written = _tensors(trainer), weight_files.names(call["output_dir"] or trainer.args.output_dir)
        suspects = [entry for entry in held if not entry.is_persistent]
        suspects += [] if written is None else _absent(held, written)
        if lost := [one.path for one in suspects if _changed(one)]:
            messages.helped(_ID, CONTRADICTS)
            messages.alarm(
                f"{_ID}: training has changed {tensors.listed(lost)}, which the saved files lack, so the model "
                "will not load as it is now. To be saved, a buffer needs persistent=True."
            )


FIX = Fix(
    id=_ID,
    severity="lost-work",
    summary="A tensor that training changes can be left out of every checkpoint without a warning.",
    symptom="No message is printed. The model that is loaded differs from the one that was saved.",
    remedy="Trainer's first save names each tensor that the run has changed and the files lack.",
    upstream="https://github.com/huggingface/peft/issues/876",
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["always"]],
    hooks=(
        *runs.subscribe(_start),
        gate.after("transformers.trainer:Trainer.save_model", _compare, takes=("output_dir",)),
    ),
    kind=SERVICE,
)
