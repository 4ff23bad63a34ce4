"""The global random state that a sampler, a dataset or a collator draws from, and a place for it in a checkpoint."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from compatfix.runtime.patching import intercept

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


def saving_beside(sign: str, value: Any) -> Any:
    """A context in which the states that upstream saves, known by their key `sign`, get this value too."""

    def save(stock: Any, /, obj: Any, *args: Any, **kwargs: Any) -> Any:
        return stock({**obj, KEY: value} if type(obj) is dict and sign in obj else obj, *args, **kwargs)

    return intercept(sys.modules["torch"], "save", save)


@contextmanager
def loading() -> Iterator[list[Any]]:
    """A context that collects those values from the files that upstream reads in it."""
    found: list[Any] = []

    def load(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        loaded = stock(*args, **kwargs)
        if type(loaded) is dict and KEY in loaded:
            found.append(loaded[KEY])
        return loaded

    with intercept(sys.modules["torch"], "load", load):
        yield found
