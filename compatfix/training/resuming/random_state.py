"""The global random state that a sampler, a dataset or a collator draws from, and a place for it in a checkpoint."""

from __future__ import annotations

import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

KEY = "data_loaders"  # in the file of random states, whose readers pass over a key that they do not know

State = tuple[Any, Any, Any]  # Python's, numpy's and that of torch on the CPU


def capture() -> State:
    """The state as it is now."""
    return random.getstate(), sys.modules["numpy"].random.get_state(), sys.modules["torch"].get_rng_state()


def restore(state: State) -> None:
    """Go back to a state."""
    random.setstate(state[0])
    sys.modules["numpy"].random.set_state(state[1])
    sys.modules["torch"].set_rng_state(state[2].cpu())


@contextmanager
def preserved() -> Iterator[None]:
    """A block that leaves the state as it found it."""
    state = capture()
    try:
        yield
    finally:
        restore(state)


def has_moved(before: State, but_for_a_seed: bool = False) -> bool:
    """Whether numbers were drawn since. Each pass of a data loader draws one seed for its workers."""
    torch, now = sys.modules["torch"], capture()
    allowed = [before[2]]
    if but_for_a_seed:
        generator = torch.Generator().set_state(before[2])
        torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)
        allowed.append(generator.get_state())
    same_numpy = sys.modules["numpy"].array_equal(before[1][1], now[1][1]) and before[1][2:] == now[1][2:]
    return not (before[0] == now[0] and same_numpy and any(torch.equal(one, now[2]) for one in allowed))


def numpy_arrays_allowed() -> Any:
    """A context in which `torch.load` reads numpy's state under `weights_only`, as it can from torch 2.5."""
    import numpy
    from torch import serialization

    if not hasattr(serialization, "safe_globals"):
        return nullcontext()
    array: Any = numpy.zeros(1, numpy.uint32)
    needed = [array.__reduce__()[0], numpy.ndarray, numpy.dtype, type(array.dtype)]
    # Leaving the context takes its types off the list, also those that the user had put there.
    return serialization.safe_globals([one for one in needed if one not in serialization.get_safe_globals()])


def _read(file: Path) -> dict[str, Any]:
    """With torch's default for `weights_only`, like the releases that can read this file with that torch."""
    with numpy_arrays_allowed(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        return sys.modules["torch"].load(file, map_location="cpu")  # type: ignore[no-any-return]


def add_loaders(file: Path, loaders: object, target: Path) -> None:
    """Write to `target` the states that upstream has just saved in `file`, and these of its data loaders."""
    sys.modules["torch"].save({**_read(file), KEY: loaders}, target)


def loaders_in(file: Path) -> Any:
    """What `add_loaders` has put into a file; None if nothing."""
    return _read(file).get(KEY) if file.is_file() else None
