"""`compatfix try`: record a script here and with other releases laid over this environment, and compare the two."""

from __future__ import annotations

import itertools
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from compatfix.cli import diff, explain, overlay, run
from compatfix.cli.console import Console
from compatfix.cli.overlay import Pin
from compatfix.comparing import reading
from compatfix.comparing.answers import Answer, compare
from compatfix.core import versions
from compatfix.core.fix import CLASH
from compatfix.core.terminal import printable, show
from compatfix.doctor import diagnosis
from compatfix.errors import CompatfixError

_USAGE = "compatfix try REQUIREMENT... [--bisect] [--unpatched] -- (SCRIPT.py | COMMAND) [ARGS...]"


class Outcome(NamedTuple):
    """With one set of releases: the comparison, or the end of the output if the script crashed."""

    answer: Answer | None
    crash: str = ""

    @property
    def word(self) -> str:
        """For a line of progress."""
        if self.answer is None or (self.answer.found and self.answer.error and self.answer.found.stage == "crash"):
            return "crashes"
        return "differs" if self.answer.found else "the same"


def register(commands: Any) -> None:
    """Add the command to the parser's help. `launch` reads its arguments itself."""
    commands.add_parser(
        "try",
        usage=_USAGE,
        help="say whether a program gives the same results with other releases, before they are installed",
        description="Records the program here, and again with these requirements, which uv installs in a "
        "temporary folder, and prints the diff. --bisect finds the first release of the first requirement's "
        "package that differs. --unpatched turns every fix off in both.",
        epilog="Exit status: 0 if the runs are the same; 1 if they differ, or it crashes there; 2 for bad usage.",
    )


def _progress(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def _requirement(text: str) -> Requirement:
    try:
        return Requirement(text)
    except InvalidRequirement:
        raise CompatfixError(
            f"{text!r} is not a requirement, such as 'transformers==5.27.1'. Usage: {_USAGE}"
        ) from None


class Trial:
    """One script, and its record in this environment."""

    def __init__(self, command: list[str], unpatched: bool, keeps_torch: bool, folder: Path) -> None:
        self._command, self._unpatched, self._keeps_torch, self._folder = command, unpatched, keeps_torch, folder
        self._numbers = itertools.count()
        self._here, self._console = folder / "here.json", Console()

    def _record(self, file: Path, packages: str = "") -> str | None:
        """The end of the output, if there is no record."""
        status = run.record(self._command, file, self._unpatched, {}, packages, self._console.call)
        return None if file.exists() else self._console.output or f"It printed nothing, and exited {status or 0}."

    def record_here(self) -> None:
        """What the others are compared with."""
        _progress("Recording the script in this environment.")
        if self._record(self._here):
            raise CompatfixError(f"in this environment the script crashed or {run.NOTHING}")
        if error := reading.read(self._here).get("error"):
            raise CompatfixError(f"in this environment the script crashed, with {error}")

    def require_repeatable(self) -> None:
        """No release is to be blamed for a script that differs from itself."""
        _progress("The runs differ. Recording the script here again, to see whether it is deterministic.")
        again = self.under([]).answer
        if again and again.found:
            why = "".join(f"; {cause.text}" for cause in again.causes if cause.kind == "randomness")
            raise CompatfixError(
                f"two runs of the script in this environment differ, first in the {again.found.stage}: "
                f"{f'{again.found.place}: '.removeprefix(': ')}{again.found.what}{why}. "
                "Call transformers.set_seed before it makes its data and its model"
            )

    def pins(self, requirements: list[str]) -> list[Pin]:
        """What these would change."""
        return overlay.changes(requirements, self._keeps_torch)

    def under(self, pins: list[Pin]) -> Outcome:
        """Record it with these laid over the environment."""
        file = self._folder / f"{next(self._numbers)}.json"
        with tempfile.TemporaryDirectory(
            "-packages", dir=self._folder
        ) as packages:  # so it is not taken for the program
            overlay.install(pins, packages)
            crash = self._record(file, packages)
        return Outcome(None, crash) if crash else Outcome(compare(self._here, file))


def _clashes(pins: list[Pin], asked: list[Requirement], unpatched: bool) -> list[str]:
    """A sentence for each pair of packages that these pins would put at odds, with the requirement that parts them."""
    here = versions.installed()
    changed = {pin.name.replace("-", "_"): pin.version or versions.UNREADABLE for pin in pins}
    there, named = {**here, **changed}, {canonicalize_name(one.name) for one in asked}
    found = []
    for one in diagnosis.diagnose(there):
        if one.fix.kind == CLASH and one.affected and (unpatched or not one.mended) and not one.fix.affected(here):
            pair = " with ".join(f"{name} {there[name]}" for name in one.fix.packages)
            ways = [f'"{name}>={version}"' for name, version in one.fixed_in.items() if name not in named]
            advice = f"Add {' or '.join(ways)} to the requirements." if ways else one.fix.advice
            found.append(f"Known conflict {one.fix.id}, of {pair}: {one.fix.summary} {advice}".strip())
    return found


def launch(words: list[str]) -> int:
    """Run the command, and return its exit status."""
    if "--" not in words:
        raise CompatfixError(f"put -- before the script. Usage: {_USAGE}")
    ours, command = words[: words.index("--")], run.command_of(words[words.index("--") + 1 :])
    asked = [_requirement(word) for word in ours if word not in ("--bisect", "--unpatched")]
    if not asked:
        raise CompatfixError(f"name a release to try. Usage: {_USAGE}")
    with tempfile.TemporaryDirectory(prefix="compatfix-") as folder:
        trial = Trial(command, "--unpatched" in ours, all(one.name.lower() != "torch" for one in asked), Path(folder))
        pins = trial.pins(list(map(str, asked)))
        if not pins:
            raise CompatfixError(f"this environment has {', '.join(map(str, asked))} already. Name another version")
        ends = _ends(asked[0].name, pins) if "--bisect" in ours else None
        clashes = _clashes(pins, asked, "--unpatched" in ours)
        for clash in clashes:
            _progress(clash)
        trial.record_here()
        _progress(f"Recording it with {', '.join(map(str, pins))}.")
        outcome = trial.under(pins)
        if outcome.word == "differs":
            trial.require_repeatable()
        if ends and outcome.word != "the same":
            outcome = _bisect(trial, asked[0].name, list(map(str, asked[1:])), ends, outcome)
    if outcome.answer:
        diff.as_text(outcome.answer)
        for clash in clashes if outcome.answer.error else ():
            show(clash, hanging=2)
    else:
        show("The script crashes with those packages, before its first call:", colour="red")
        for line in outcome.crash.strip().splitlines()[-3:]:
            show(line, 2, hanging=2)
        for clash in clashes:
            show(clash, hanging=2)
        if not (explain.show_known(outcome.crash) or clashes):
            show("No known bug or removed name has this message.")
    return int(outcome.word != "the same")


def _ends(package: str, pins: list[Pin]) -> tuple[Version, Version]:
    by_name = {pin.name: pin.version for pin in pins}
    start, end = (
        versions.parse(one or "") for one in (versions.from_metadata(package), by_name.get(canonicalize_name(package)))
    )
    if start is None or end is None:
        raise CompatfixError(
            f"--bisect needs {package} installed, and another of its releases as the first requirement"
        )
    return start, end


def _bisect(trial: Trial, package: str, others: list[str], ends: tuple[Version, Version], last: Outcome) -> Outcome:
    """A release that cannot be installed or run is passed over, unless it is the crash that is sought."""
    waiting, passed = overlay.releases_between(package, *ends), []
    first, same = waiting.pop(), ends[0]
    while waiting:
        release = waiting.pop(place := len(waiting) // 2)
        try:
            outcome: Outcome | None = trial.under(trial.pins([f"{package}=={release}", *others]))
        except CompatfixError:
            outcome = None
        if outcome is None or (outcome.word == "crashes" and last.word != "crashes"):
            passed.append(release)
        elif outcome.word == "the same":
            waiting, same = waiting[place:], release
        else:
            waiting, first, last = waiting[:place], release, outcome
        _progress(f"{package} {release}: {outcome.word if outcome else 'cannot be installed'}; {len(waiting)} left.")
    show(f"{package} {first} is the first release that {last.word}; {same} is the same as here.", colour="bold")
    if between := [str(one) for one in passed if min(same, first) < one < max(same, first)]:
        show(f"Between them, {', '.join(between)} could not be run.")
    if others and same == ends[0]:
        show(f"Each was tried with {', '.join(others)}, which may be the cause instead.")
    return last
