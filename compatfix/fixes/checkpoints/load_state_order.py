"""`save_state` keeps nothing of a data loader, and the copy that `skip_first_batches` makes counts its epochs apart.

After a save in the middle of an epoch, a loop that simply reads its loader is left alone: it may be dropping batches
from the first epoch on, which gives the right order by itself. A state saved between epochs goes on at the next; if
the loop then drops the finished epochs without training its prepared model, the loader is put back there.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, ref

from compatfix.core import gate, messages
from compatfix.core.calls import Call
from compatfix.core.fix import TRAINING, Fix
from compatfix.core.patching import intercept
from compatfix.core.versions import Span
from compatfix.training.resuming import loader_state, random_state
from compatfix.training.runs import loaders

_ID = "load-state-order"
_loaded: WeakKeyDictionary[Any, loader_state.Saved] = WeakKeyDictionary()  # until the loader is next read
# Loaders that were moved on a guess, until something is trained: what was saved, by whom, and the weights' versions.
_guessed: WeakKeyDictionary[Any, tuple[loader_state.Saved, Any, list[int]]] = WeakKeyDictionary()


def _file(accelerator: Any, folder: str) -> Path:
    return Path(folder, f"random_states_{accelerator.process_index}.pkl")


def _save_state(call: Call) -> None:
    saved = [loader_state.describe(loader) for loader in call.instance._dataloaders]
    if any(saved) and (file := _file(call.instance, call.result)).is_file():
        random_state.add_loaders(file, saved, file)


def _load_state(stock: Any, accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
    # A loader that has finished an epoch, or was told one, is where the script wants it.
    fresh, folders = [getattr(loader, "iteration", None) == 0 for loader in accelerator._dataloaders], []

    def note_folder(load: Any, /, input_dir: str, *args: Any, **kwargs: Any) -> Any:
        folders.append(input_dir)  # which accelerate finds by itself under automatic naming
        return load(input_dir, *args, **kwargs)

    module = sys.modules["accelerate.accelerator"]
    with random_state.numpy_arrays_allowed(), intercept(module, "load_accelerator_state", note_folder, _ID):
        result = stock(accelerator, *args, **kwargs)
    found = random_state.loaders_in(_file(accelerator, folders[0]))
    for loader, is_fresh, saved in zip(accelerator._dataloaders, fresh, found or ()):
        if is_fresh and saved and not getattr(loader, "use_stateful_dataloader", False):
            _loaded[loader] = saved
            if saved.get("between_epochs") and accelerator._models:
                _guessed[loader] = saved, ref(accelerator), _versions(accelerator)
    return result


def _versions(accelerator: Any) -> list[int]:
    return [weight._version for model in getattr(accelerator, "_models", ()) for weight in model.parameters()]


def _backward(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _guessed:
        _guessed.clear()
    return stock(*args, **kwargs)


def _go_on(reader: Any) -> None:
    """Only where the loop shows that it starts in the saved epoch: it skips within it, or has told the loader.

    Any other may read from the first epoch again and drop the batches, which brings the loader there by itself. One
    that saved between epochs is taken to start at the next, and is put back there if it drops that many epochs.
    """
    loader, skipped = loader_state.copies.get(reader, (reader, None))
    if saved := _loaded.pop(loader, None):
        skips = skipped is not None and skipped <= saved.get("batches", 0)
        if loader.iteration == saved["epoch"] or skips:
            _guessed.pop(loader, None)
        if loader.iteration != saved["epoch"] and (loader.iteration or not (skips or saved.get("between_epochs"))):
            _guessed.pop(loader, None)
            return
    elif loader in _guessed and loader.iteration == 2 * _guessed[loader][0]["epoch"]:
        saved, accelerator, versions = _guessed.pop(loader)
        if _versions(accelerator()) != versions:
            return
        loader.iteration = reader.iteration = 0
    else:
        return
    loader_state.resume(loader, saved, _ID)
    _move(loader, saved["epoch"])
    reader.iteration = max(reader.iteration, loader.iteration)


def _move(loader: Any, epoch: int) -> None:
    """The loader tells its sampler and dataset when it is next read, but misses a sampler that it has wrapped."""
    if loader.iteration < epoch:
        loader.iteration = epoch
        samplers = loaders.samplers(loader)
        for sampler in (one for one in samplers if type(one).__name__ == "SeedableRandomSampler"):
            sampler.set_epoch(epoch)
        if any(hasattr(one, "set_epoch") for one in (*samplers, loader.dataset)):
            messages.acted(_ID)


def _skipping(stock: Any, /, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
    copy = stock(dataloader, *args, **kwargs)
    if hasattr(copy, "iteration") and hasattr(dataloader, "iteration"):
        copy.iteration = copy.iteration or dataloader.iteration
    return copy


def _iterate(stock: Any, reader: Any, /) -> Any:
    _go_on(reader)
    return _then_move_on(stock(reader), reader) if reader in loader_state.copies else stock(reader)


def _then_move_on(batches: Iterator[Any], copy: Any) -> Iterator[Any]:
    yield from batches
    loader = loader_state.copies[copy][0]
    loader.iteration = max(loader.iteration, copy.iteration)


_ACCELERATOR, _LOADERS = "accelerate.accelerator:Accelerator", "accelerate.data_loader"
_ITERATORS = f"{_LOADERS}:DataLoaderShard.__iter__ DataLoaderDispatcher.__iter__"


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="After Accelerator.load_state or skip_first_batches, a data loader shuffles differently from an "
    "uninterrupted run.",
    symptom="No message is printed. The orders of earlier epochs are repeated, and in a resumed epoch some examples "
    "are seen twice and others never.",
    remedy="The file of random states also stores each loader's epoch and shuffle state. They are restored if the loop "
    "continues with skip_first_batches or set_epoch, or saved between epochs. An epoch that skipped batches "
    "counts as an epoch.",
    upstream="https://github.com/huggingface/accelerate/issues/3996",
    affects=({"accelerate": Span("0.24.0")},),
    bites_if=[["own-loop"]],
    hooks=(
        gate.after(f"{_ACCELERATOR}.save_state", _save_state, when=TRAINING),
        gate.around(f"{_ACCELERATOR}.load_state", _load_state, when=TRAINING),
        gate.around(f"{_ACCELERATOR}.backward", _backward, when=TRAINING),
        loader_state.HOOK,
        gate.around(f"{_LOADERS}:skip_first_batches", _skipping, when=TRAINING, imported_in=gate.LIBRARIES),
        gate.around(_ITERATORS, _iterate, when=TRAINING),
    ),
    changes_numbers=True,
    only_if="you resume a custom training loop",
)
