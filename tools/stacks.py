"""The stacks that are tested: tox's environments, and for the sweep every transformers release and both sides of
every other boundary. After a change to `ENVIRONMENTS`, run `python -m tools.tox_file`.
"""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from compatfix.core.releases import OLDEST_SUPPORTED, RELEASES
from compatfix.core.versions import Span

from .upstream.suites import NEEDS

_ROOT = Path(__file__).parents[1]
TORCH, NEWEST_TORCH = "torch==2.13.0", "torch==2.16.0"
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


class Environment(NamedTuple):
    """One tox environment: what it installs besides pytest, and what pytest is given."""

    name: str
    deps: tuple[str, ...]
    tests: str
    alone: str = ""  # a package to install without its requirements, most of which its tests do not need
    command: str = ""  # in place of pytest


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


def _around(fix_id: str, releases: str) -> list[Pins]:
    """Both sides of a boundary in transformers. The sweep of every release does not show that a fix is inert."""
    return [Pins(of_its_time(one), only=(fix_id,)) for one in releases.split()]


def _with(package: str, versions: str, transformers: str, *only: str) -> list[Pins]:
    """Releases of peft or TRL, with what their probes import."""
    base = (TORCH,) if package == "peft" else (TORCH, "datasets>=3.1", "rich", "peft==0.17.1")
    return [
        Pins({**of_its_time(one), package: version}, base, only)
        for one in transformers.split()
        for version in versions.split()
    ]


def _clash(fix_id: str, package: str, pairs: str) -> list[Pins]:
    """`release/transformers` or `release/transformers/accelerate`, without the PEFT that could clash as well."""
    # TRL 0.9 holds numpy below 2, which later releases of pyarrow refuse.
    base = (TORCH,) if package == "peft" else (TORCH, "datasets==4.4.1", "pyarrow==21.0.0", "rich")
    stacks = []
    for version, transformers, *accelerate in (pair.split("/") for pair in pairs.split()):
        versions = {**of_its_time(transformers), **dict(zip(["accelerate"], accelerate)), package: version}
        stacks.append(Pins(versions, base, (fix_id,)))
    return stacks


_OLD = ("torch==2.5.0", "numpy<2", "setuptools<80")
_XLA = ("torch==2.3.0", "torch_xla==2.3.0", "numpy<2", "setuptools<80")
_TRL = (TORCH, "datasets==3.1.0", "rich")

EVERY_RELEASE = [
    Pins(of_its_time(one)) for one in RELEASES["transformers"] if Span(OLDEST_SUPPORTED["transformers"]).covers(one)
]
_BOUNDARIES = [
    *_pairs("4.31.0", "0.20.3 0.21.0 0.22.0 0.23.0 0.24.0", "fsdp-bf16-autocast", "hidden-nan-loss", base=_OLD),
    *_pairs("4.38.2", "0.28.0 0.29.0 0.29.1 0.29.2", "xla-state", "nvidia-smi-once", base=_XLA),
    *_pairs("4.35.2 4.36.0 4.37.2 4.38.2 4.39.3 4.40.2 4.41.0", "0.27.2", "xla-checkpoint-cache", base=_XLA),
    *_pairs("4.45.0", "0.29.3 0.30.0 0.33.0 0.34.0", "optimizer-train-mode", "lomo-search"),
    *_pairs("4.39.3", "0.34.2 1.0.0", "accelerator-loader-arguments"),
    *_pairs("4.38.2", "0.27.2", "old-accelerate-names"),
    *_pairs("4.38.0 4.40.0", "1.0.0", "accelerator-loader-arguments"),
    *_pairs("4.51.3 4.52.0 5.27.1", "1.2.1 1.3.0", "unwrap-keep-compile"),
    *_pairs("4.57.6", "1.6.0 1.7.0 1.13.0 1.14.0 1.15.0", "resume-data-order", "evaluate-before-train"),
    *_pairs("4.57.6", "1.6.0 1.7.0 1.13.0", "resume-sharded-optimizer"),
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
    *_pairs("4.31.0", "0.24.0", "sampler-epoch", base=_OLD),
    *_pairs("4.38.2", "0.27.2", "data-seed", "resume-shuffle"),
    *_with("peft", "0.13.2", "4.38.0 4.54.1 4.55.0", "peft-eval-loss"),
    *_with("trl", "0.11.4", "4.45.2", "dpo-precomputed-reference", "adapter-reference"),
    *_with("trl", "0.12.0 0.12.2 0.13.0", "4.46.3", "dpo-precomputed-reference", "old-trl-arguments"),
    *_with("trl", "0.16.1 0.17.0 0.18.2 0.19.1 0.20.0", "4.53.3", "packing-drops-masks", "answer-header"),
    *_with("trl", "0.19.0 0.23.1 0.24.0", "4.57.6", "answer-header"),
    *_with("trl", "0.28.0 0.29.0", "4.57.6", "adapter-reference"),
    *_with("trl", "0.12.2 0.15.2 0.16.0", "4.46.3", "sft-end-of-text"),
    *_pairs("4.38.0", "0.28.0 0.29.0", "resume-cpu-ranks"),
    *_with("trl", "0.28.0 0.29.0", "4.57.6", "resume-reference"),
    *_with("peft", "0.13.2", "4.38.0 4.41.0", "resume-adapters"),
    *_pairs("4.31.0", "0.20.3", "plateau-per-rank", base=_OLD),
    *_clash("sft-end-of-text", "trl", "0.8.0/4.40.2"),
    *_with("peft", "0.10.0", "4.40.2", "adapter-omissions", "merge-tied-head"),
    *_with("peft", "0.22.0", "5.27.1", "adapter-omissions", "merge-tied-head"),
    *_with("peft", "0.10.0", "4.40.2", "adapter-keys", "newer-adapter-config"),
    *_with("peft", "0.21.3 0.22.0", "5.27.1", "adapter-keys", "newer-adapter-config"),
    *_with("trl", "0.15.2 0.16.0", "4.50.3", "rollout-stop-tokens"),
    *_with("trl", "0.21.0 0.22.0", "4.55.4", "rollout-stop-tokens", "dapo-scale"),
    *_with("peft", "0.20.0 0.21.3 0.22.0", "5.27.1", "weighted-adapters"),
    *_with("peft", "0.10.0", "4.40.2", "weighted-adapters"),
    *_with("trl", "1.9.0 1.9.1", "4.57.6", "dapo-scale"),
    *_with("trl", "1.14.1 1.14.2", "4.57.6", "rollout-stop-tokens"),
    *_around("half-precision-default", "4.48.3 4.49.0"),
    *_around("old-config-attributes", "4.57.6 5.0.0"),
    *_around("old-model-generation", "4.37.2 4.38.0 4.45.2 4.46.0"),
    *_around("old-model-helpers", "4.47.1 4.48.0"),
    *_around("cache-crop", "5.19.0 5.20.0"),
    *_around("layoutlm-tokenizer", "4.57.6 5.0.0"),
    *_around("old-pipelines", "4.57.6 5.0.0"),
    *_around("old-tuple-caches", "4.47.1 4.48.0"),
    *_around("old-tokenizer-classes", "4.33.3 4.34.0"),
    *_around("new-arguments", "4.38.0 5.22.0 5.23.0"),
    *_clash("old-adapter-state-dict", "peft", "0.2.0/4.33.3 0.3.0/4.33.3 0.22.0/5.27.1"),
    *_clash("peft-cache-keyword", "peft", "0.18.1/5.23.0 0.18.1/5.24.0 0.14.0/5.27.1 0.21.3/5.27.1 0.22.0/5.27.1"),
    *_clash("old-peft-names", "peft", "0.9.0/4.40.2 0.10.0/4.40.2"),
    *_clash("peft-missing-names", "peft", "0.13.2/4.42.4 0.14.0/4.42.4"),
    *_clash("peft-missing-names", "peft", "0.14.0/4.43.0/0.31.0 0.15.0/4.43.0/0.31.0 0.15.0/4.43.0/0.32.0"),
    *_clash("peft-missing-names", "peft", "0.17.1/4.51.3 0.18.0/4.51.3 0.18.1/4.51.3 0.18.0/4.52.0"),
    *_clash("peft-missing-names", "peft", "0.6.2/4.57.6 0.6.2/5.0.0 0.7.0/5.0.0"),
    *_clash("old-trl-names", "trl", "0.8.6/4.39.0 0.9.2/4.39.0"),
    *_clash("trl-removed-imports", "trl", "0.7.11/4.38.2 0.7.11/4.39.0 0.8.0/4.39.0"),
    *_clash("trl-removed-imports", "trl", "0.9.6/4.57.6 0.9.4/5.0.0 0.9.6/5.0.0 0.22.2/5.0.0 0.23.0/5.0.0"),
    *_clash("trl-warnings-issued", "trl", "0.23.0/5.0.0 0.12.1/5.1.0 0.13.0/5.1.0 0.27.1/5.2.0 0.27.2/5.2.0"),
    *_clash("trl-optional-packages", "trl", "0.27.2/5.2.0 0.10.1/5.3.0 0.11.0/5.3.0 0.28.0/5.3.0 0.29.0/5.3.0"),
]


def _merged(stacks: list[Pins]) -> list[Pins]:
    """A stack that several rows name is run once, with the probes of all."""
    by_name: dict[str, Pins] = {}
    for pins in stacks:
        earlier = by_name.get(pins.name, pins)
        base, only = (tuple(dict.fromkeys(both)) for both in (earlier.base + pins.base, earlier.only + pins.only))
        by_name[pins.name] = Pins(pins.versions, base, only)
    return list(by_name.values())


BOUNDARIES = _merged(_BOUNDARIES)


def _files(names: str) -> str:
    found = (next(_ROOT.glob(f"tests/stack/**/test_{name}.py")) for name in names.split())
    return " ".join(path.relative_to(_ROOT).as_posix() for path in found)


SUITE, PROBES, CORE = "tests/stack", _files("probes"), "tests/core"
_OLD_TRL = _files("old_trl")
_WITH_PEFT = " ".join(
    [
        f"{_files('doctor_runs')}::test_an_adapter_takes_its_model_from_the_base",
        _files("precision_adapters diverting"),
    ]
)
# For a stack that is there for another package: the probes that depend on transformers alone run elsewhere.
_NOT_ALONE = '-k "not transformers_alone"'
_PAIRS = f"{PROBES} {_NOT_ALONE}"
_WITH_TRL, _WITH_XLA = f"{_files('probes trl adapters')} {_NOT_ALONE}", f"{_files('probes xla')} {_NOT_ALONE}"


def _env(name: str, transformers: str, tests: str, more: str = "", base: tuple[str, ...] = (TORCH,)) -> Environment:
    """A release with the sweep's accelerate and torch. `more` adds requirements, or replaces those."""
    pins = [f"{package}=={version}" for package, version in of_its_time(transformers).items()]
    by_package = {pin.partition("==")[0]: pin for pin in (*base, *pins, *more.split())}
    return Environment(name, tuple(by_package.values()), tests)


_TRL_OF_2024 = "accelerate==1.1.1 peft==0.13.2 datasets==3.1.0"
_TRL_NEWEST = "trl==1.21.0 peft==0.22.0 datasets==5.2.0 sentence-transformers==6.3.0"
_ON_4_46 = (
    "probes accumulation loss_function fail_safe lifecycle models pretrained doctor_runs epochs own_models portable "
    "every_fix version_4"
)
_ON_4_40 = "probes every_fix accumulation epochs waste data old_code old_names old_models new_code"
_ON_4_57 = "engines models labels saving portable own_models old_models new_code settings version_4"
_REVERT = f"{_files('lifecycle')}::test_revert_restores_every_attribute_and_the_behaviour"
_WITH_LIBRARIES = (
    "renamed_modules saved_adapters resume_adapters sequences adapter_keys length_grouping "
    "old_models_in_libraries every_fix"
)
_FOR_LLAMA_FACTORY = "accelerate==1.11.0 trl==0.24.0 peft==0.18.1 datasets==4.0.0 omegaconf pydantic pip"
_UPSTREAM = "python -m tools.upstream --quick"
_NEWEST = RELEASES["transformers"][-1]

# The slowest first, so that parallel runs end together.
ENVIRONMENTS = [
    _env("newest-suite", _NEWEST, SUITE, "tensorboard lomo-optim uv lightning libcst pillow"),
    _env("examples", _NEWEST, "tests/examples", "uv libcst"),
    _env("upstream", _NEWEST, "", f"peft==0.22.0 pip {' '.join(NEEDS)}")._replace(command=_UPSTREAM),
    # An earlier release gets the tests of what it does in its own way.
    _env("hf4460", "4.46.0", _files(_ON_4_46), "torch==2.5.0 setuptools"),
    _env("hf4402", "4.40.2", _files(_ON_4_40), "accelerate==0.30.1"),
    _env("hf4490", "4.49.0", _files("batches data_after_resume")),  # its callbacks get no data loader
    _env("hf4513", "4.51.3", _files("ownership resume epochs own_models")),
    _env("hf4576", "4.57.6", f"{_files(_ON_4_57)} {_REVERT}", "liger-kernel==0.6.4 pillow"),
    _env("hf530", "5.3.0", _files("probes models resume tokenizers old_models")),
    _env("deepspeed0154", "4.46.3", _files("deepspeed"), "deepspeed==0.15.4 ninja setuptools"),
    _env("deepspeednewest", _NEWEST, _files("deepspeed"), "deepspeed==0.19.8 ninja setuptools"),
    _env("trl0114", "4.46.3", _WITH_TRL, f"trl==0.11.4 rich {_TRL_OF_2024}"),
    _env(
        "trl0122",
        "4.46.1",
        f"{_files('length_grouping tokenizers every_fix')} {_WITH_TRL}",
        f"trl==0.12.2 sentence-transformers==3.3.1 scikit-learn {_TRL_OF_2024}",
    ),
    _env(
        "trlnewest",
        _NEWEST,
        f"{_OLD_TRL} {_files(_WITH_LIBRARIES)} {_WITH_PEFT} {_WITH_TRL}",
        f"{_TRL_NEWEST} wandb mlflow-skinny comet_ml",
    ),
    _env(
        "trl0191",
        "4.53.3",
        _files("adapters saved_adapters resume_adapters adapter_keys old_trl renamed_modules"),
        "trl==0.19.1 peft==0.17.1 datasets==3.6.0",
    ),
    _env("trl086", "4.40.2", _OLD_TRL, "trl==0.8.6 accelerate==0.28.0 peft==0.10.0 datasets==2.19.2 rich"),
    _env("llamafactory", "5.3.0", _files("frameworks"), _FOR_LLAMA_FACTORY)._replace(alone="llamafactory==0.9.5"),
    _env("xla0291", "4.38.2", _WITH_XLA, "accelerate==0.29.1", _XLA),
    _env("xla4393", "4.39.3", _WITH_XLA, "accelerate==0.29.2", _XLA),
    _env("xlagood", "4.41.2", _WITH_XLA, "accelerate==0.30.1", _XLA),
    _env("fsdp0220-probes", "4.31.0", PROBES, "accelerate==0.22.0", _OLD),
    _env("fsdp0230-probes", "4.31.0", PROBES, "accelerate==0.23.0", _OLD),
    _env("fsdpgood-probes", "4.31.0", PROBES, "accelerate==0.24.0", _OLD),
    _env("clashtrain-probes", "4.45.2", _PAIRS, "accelerate==0.33.0"),
    _env("clashunwrap-probes", "4.52.4", _PAIRS, "accelerate==1.2.1"),
    _env("clashloader-probes", "4.39.3", _PAIRS, "accelerate==1.0.1"),
    _env("clashpeft", "5.0.0", f"{PROBES} -k clash", "peft==0.17.1"),
    _env("clashtrl", "5.3.0", f"{_OLD_TRL} -k clashes", "trl==0.22.2 peft==0.18.1 datasets==4.4.1"),
    _env("py314-newest", _NEWEST, _files("fail_safe plain_means"), NEWEST_TORCH),
    Environment(
        "py39-core-lowest",
        ("wrapt==1.14.1", "packaging==21.3", "PyYAML==5.3.1", "tomli==1.1.0", "libcst==1.1.0", "tqdm==4.60.0"),
        CORE,
    ),
    Environment("py314-core", ("libcst", "tqdm"), CORE),
]
# Unpinned, and run only when they are named.
WEEKLY = [
    Environment("latest-suite", ("torch", "transformers", "accelerate"), SUITE),
    Environment("latesttrl", ("torch", "trl", "peft"), f"{_WITH_TRL} {_OLD_TRL}"),
]
