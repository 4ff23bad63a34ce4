"""The stacks that the sweep runs: every transformers release, and both sides of every other boundary."""

from __future__ import annotations

from typing import NamedTuple

from compatfix.core.releases import OLDEST_SUPPORTED, RELEASES
from compatfix.core.versions import Span

TORCH = "torch==2.13.0"
_ACCELERATE_OF_ITS_TIME = {
    "4.40.0": "0.28.0",  # for transformers before 4.40.0
    "4.45.0": "0.33.0",
    "4.46.2": "1.0.1",
    "4.48.0": "1.1.1",
    "4.50.0": "1.3.0",
    "4.53.0": "1.6.0",
    "5.0.0": "1.10.1",
    "5.8.0": "1.12.0",
}


class Pins(NamedTuple):
    """`base` is what an environment is made with, and `versions` what is swapped in it. `only` limits the probes."""

    versions: dict[str, str]
    base: tuple[str, ...] = (TORCH,)
    only: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """The stack in one word."""
        torch = self.base[0].replace("==", "-")
        return "_".join([*(f"{package}-{version}" for package, version in self.versions.items()), torch])


def of_its_time(transformers: str) -> dict[str, str]:
    """A transformers release with an accelerate that was current then."""
    earlier = (
        version for before, version in _ACCELERATE_OF_ITS_TIME.items() if Span(fixed=before).covers(transformers)
    )
    return {"transformers": transformers, "accelerate": next(earlier, RELEASES["accelerate"][-1])}


def _pairs(transformers: str, accelerates: str, *only: str, base: tuple[str, ...] = (TORCH,)) -> list[Pins]:
    return [
        Pins({"transformers": one, "accelerate": other}, base, only)
        for one in transformers.split()
        for other in accelerates.split()
    ]


_OLD = ("torch==2.5.0", "numpy<2", "setuptools<80")
_XLA = ("torch==2.3.0", "torch_xla==2.3.0", "numpy<2", "setuptools<80")
_TRL = (TORCH, "datasets==3.1.0", "rich")

EVERY_RELEASE = [
    Pins(of_its_time(one)) for one in RELEASES["transformers"] if Span(OLDEST_SUPPORTED["transformers"]).covers(one)
]
BOUNDARIES = [
    *_pairs("4.31.0", "0.20.3 0.21.0 0.22.0 0.23.0 0.24.0", "fsdp-bf16-autocast", "hidden-nan-loss", base=_OLD),
    *_pairs("4.38.2", "0.28.0 0.29.0 0.29.1 0.29.2", "xla-state", "nvidia-smi-once", base=_XLA),
    *_pairs("4.35.2 4.36.0 4.37.2 4.38.2 4.39.3 4.40.2 4.41.0", "0.27.2", "xla-checkpoint-cache", base=_XLA),
    *_pairs("4.45.0", "0.29.3 0.30.0 0.33.0 0.34.0", "optimizer-train-mode"),
    *_pairs("4.39.3", "0.34.2 1.0.0", "accelerator-loader-arguments"),
    *_pairs("4.38.0 4.40.0", "1.0.0", "accelerator-loader-arguments"),
    *_pairs("4.51.3 4.52.0 5.27.1", "1.2.1 1.3.0", "unwrap-keep-compile"),
    *_pairs("4.57.6", "1.6.0 1.7.0 1.13.0 1.14.0 1.15.0", "resume-data-order", "evaluate-before-train"),
    *_pairs("4.38.2 4.46.3", "1.7.0", "resume-data-order"),
    *_pairs("4.50.3 4.51.0", "1.6.0", "resume-rng-state", base=("torch==2.4.1",)),
    *_pairs("4.50.3 4.51.0 4.51.3 4.52.0", "1.6.0", "resume-rng-state", base=("torch==2.5.0",)),
    *_pairs("4.46.3 4.51.3", "1.6.0", "resume-rng-state", base=("torch==2.5.1",)),
    *_pairs("4.46.3 4.47.0 4.51.3", "1.6.0", "resume-rng-state", base=("torch==2.6.0",)),
    *_pairs("4.45.2 4.46.0 4.46.2 4.47.1 4.48.0", "1.1.1", "loss-function-compile", "default-loss-compile", base=_OLD),
    *(
        Pins({**of_its_time(transformers), "trl": trl}, _TRL, ("trl-batch-samples",))
        for transformers, trl in (
            ("4.45.2", "0.11.4"),
            ("4.46.0", "0.11.4"),
            ("4.46.0", "0.10.1"),
            ("4.46.0", "0.12.0"),
        )
    ),
    *(
        Pins({**of_its_time(transformers), "peft": peft}, (TORCH, "peft"), ("peft-hybrid-cache",))
        for transformers, pefts in (("4.57.6", "0.17.1"), ("5.0.0", "0.15.2 0.16.0 0.17.1 0.18.0"))
        for peft in pefts.split()
    ),
]
