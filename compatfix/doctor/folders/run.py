"""One run, or one part of a resumed run, as its folder shows it: the versions, the model and the setting."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from compatfix.core.releases import OLDEST_SUPPORTED, RELEASES
from compatfix.core.versions import PACKAGES, Span, Stack, Unpinned, parse, release
from compatfix.doctor.folders import releases
from compatfix.doctor.folders.folder import Folder
from compatfix.doctor.folders.history import History, number
from compatfix.doctor.folders.pickled import plain
from compatfix.doctor.pins import reports
from compatfix.source.documents import strings, table
from compatfix.source.files import File

NOT_RECORDED = Unpinned("not recorded")
# How the name of a model's class ends, by an adapter's task.
_TASKS = {
    "CAUSAL_LM": ("ForCausalLM", "LMHeadModel"),
    "SEQ_2_SEQ_LM": ("ForConditionalGeneration",),
    "SEQ_CLS": ("ForSequenceClassification",),
    "TOKEN_CLS": ("ForTokenClassification",),
    "QUESTION_ANS": ("ForQuestionAnswering",),
}
_TRAINERS = ("SFT", "DPO", "ORPO", "CPO", "KTO", "BCO", "GRPO", "RLOO", "PPO", "Reward", "SentenceTransformer")


def _count(value: object) -> int | None:
    return int(found) if (found := number(value)) and 1 <= found < 2**31 else None


def _version(value: object) -> str | None:
    return value if isinstance(value, str) and parse(value) else None


@dataclass
class SavedRun:
    """`part` is this part's entry in compatfix.json, or empty. Each fact is None where nothing tells."""

    folder: Folder
    history: History
    part: dict[str, Any] = field(default_factory=dict)
    is_last: bool = True
    given: Stack = field(default_factory=dict)  # with -r

    def option(self, name: str) -> Any:
        """A training argument. It may be a secret, so it is for tests, never for a message."""
        return plain(self.folder.arguments.attributes.get(name))

    def uses(self, *names: str) -> bool | None:
        """Whether one of these arguments is on."""
        return any(map(self.option, names)) if self.has_arguments else None

    @property
    def has_arguments(self) -> bool:
        """Whether training_args.bin was read."""
        return bool(self.folder.arguments.attributes)

    def _in_card(self, name: str) -> int | None:
        """A hyperparameter that Trainer's card lists only if it is above 1."""
        text = self.folder.card.text
        found = re.search(rf"^- {name}: (\d{{1,9}})$", text, re.MULTILINE)
        return _count(int(found[1])) if found else 1 if "- train_batch_size:" in text else None

    @cached_property
    def accumulation(self) -> int | None:
        """The micro-batches of a step."""
        name = "gradient_accumulation_steps"
        return _count(self.part.get(name)) or _count(self.option(name)) or self._in_card(name)

    @cached_property
    def ranks(self) -> int | None:
        """The processes that trained."""
        states = sum(bool(re.fullmatch(r"rng_state_\d+\.pth", name)) for name in self.folder.names)
        pickled = _count(table(self.option("distributed_state")).get("num_processes"))
        by_files = states or (1 if "rng_state.pth" in self.folder.names else None)
        return _count(self.part.get("ranks")) or pickled or by_files or self._in_card("num_devices")

    @property
    def gpus(self) -> int:
        """The GPUs of one process, which are several under DataParallel."""
        return _count(self.part.get("gpus_in_process")) or _count(self.option("_n_gpu")) or 1

    def runs_on(self, *kinds: str) -> bool | None:
        """Whether accelerate's distributed type, or the argument of that name, is one of these."""
        kind = plain(table(self.option("distributed_state")).get("distributed_type"))
        return kind in kinds or self.uses(*map(str.lower, kinds))

    @cached_property
    def trainer(self) -> str | None:
        """The kind of trainer, such as DPO; empty for Trainer itself."""
        name = self.folder.arguments.name.rpartition(".")[2]
        if self.has_arguments:
            by_fields = "SFT" * ("packing" in self.folder.arguments.attributes)
            by_fields = by_fields or "DPO" * ("precompute_ref_log_probs" in self.folder.arguments.attributes)
            named = next((one for one in _TRAINERS if name.startswith(one)), by_fields)
            if named or not self.history.logged("rewards/chosen"):
                return named or "TRL" * self.folder.arguments.name.startswith("trl.")
        if self.history.logged("rewards/chosen"):
            return "DPO"
        tags = self.folder.card.text
        return next((one for one in _TRAINERS if f"\n- {one.lower()}\n" in tags), "" if tags else None)

    @property
    def generates(self) -> bool:
        """Whether the trainer samples the texts that it trains on."""
        return self.trainer in ("GRPO", "RLOO", "PPO") or "temperature" in self.folder.arguments.attributes

    @cached_property
    def architecture(self) -> str:
        """The model's class, or "" if it is not known."""
        configured = strings(self.folder.config.get("architectures"))
        if head := _TASKS.get("".join(strings(self.folder.adapter.get("task_type")))):  # it need not be the base's
            configured = [
                one if one.endswith(head) else re.sub("(For[A-Z]|LMHead|Model$).*", head[0], one) for one in configured
            ]
        names = [
            self.part.get("architecture"),
            table(self.folder.adapter, "auto_mapping").get("base_model_class"),
            *configured,
        ]
        known = (string for string in strings(names) if string.isidentifier() and not string.startswith("Peft"))
        return next(known, "")[:100].removeprefix("FSDP")

    @property
    def endings(self) -> tuple[str, ...]:
        """How the name of the model's class may end; empty if it may be anything."""
        task = "".join(strings(self.folder.adapter.get("task_type")))
        return (self.architecture,) if self.architecture else _TASKS.get(task, ())

    def is_a(self, *endings: str) -> bool | None:
        """Whether the name of the model's class ends in one of these."""
        return self.endings[0].endswith(endings) if self.endings else None

    @cached_property
    def stack(self) -> Stack:
        """The run's versions: from its record, its configs, its card, and last from -r."""
        recorded = table(self.part, "packages")
        if _version(recorded.get("transformers")):
            return {name: _version(recorded.get(name)) for name in PACKAGES}
        return {name: self._inferred(name) for name in PACKAGES}

    @cached_property
    def _card_versions(self) -> dict[str, str]:
        section = self.folder.card.text.partition("Framework versions")[2].partition("\n#")[0]
        claims = reports.claims(File(self.folder.card.name, section))
        return {claim.package: claim.version for claim in claims if claim.version and not claim.conditional}

    def _inferred(self, package: str) -> str | Unpinned | None:
        named = [self.folder.config.get(f"{package}_version"), self.folder.adapter.get(f"{package}_version")]
        versions = [
            string for string in strings([*named, self._card_versions.get(package)]) if parse(string) and self.is_last
        ]
        given = _version(self.given.get(package))
        if package == "transformers":
            return self._transformers([*versions, *filter(None, [given])])
        present = {
            "trl": self.trainer not in ("", "SentenceTransformer") or package in self._card_versions,
            "peft": bool(self.folder.adapter),
            "torch_xla": self.runs_on("XLA", "TPU"),
        }
        return next(iter(versions), given) or (NOT_RECORDED if present.get(package, True) else None)

    def _transformers(self, named: list[str]) -> str | Unpinned:
        """A config can have been saved again later. The arguments that a release has also tell which it was."""
        fitting = releases.with_fields(self.folder.arguments.attributes) if self.is_last else ()
        if named:
            return next((one for one in named if release(one) in map(release, fitting)), named[0])
        if len(fitting) == 1:
            return fitting[0]
        if fitting:
            return Unpinned(f"{fitting[0]} to {fitting[-1]}, by its arguments", fitting)
        supported = filter(Span(OLDEST_SUPPORTED["transformers"]).covers, RELEASES["transformers"])
        return Unpinned(NOT_RECORDED.description, tuple(supported))

    @property
    def releases(self) -> tuple[str, ...]:
        """The transformers releases that the run may have had."""
        version = self.stack["transformers"]
        return (version,) if isinstance(version, str) else (version and version.candidates) or ()


def parts(folder: Folder, given: Stack) -> list[SavedRun]:
    """A run for each part in the record, and one more if training went on without compatfix."""
    history = History(folder.state)
    recorded = list(folder.record.get("parts", ()))
    if recorded:
        last, saved = recorded[-1], _version(folder.config.get("transformers_version"))
        ended = number(last.get("last_step"))
        # A checkpoint's record ends at that checkpoint, though the run may have gone on to save only its state.
        ran_on = folder.record_is_earlier and history.resumed_at != ended
        if ended is not None and ended < history.step and not ran_on:
            recorded.append({"resumed": True} if ended else {})
        elif saved and saved != table(last, "packages").get("transformers", saved):
            folder.remarks.append(f"config.json was saved by transformers {saved}, which compatfix.json does not name")
    recorded = recorded or [{}]
    return [SavedRun(folder, history, part, part is recorded[-1], given) for part in recorded]
