"""Doctor's two output formats."""

from __future__ import annotations

import json
from typing import Any

from compatfix.core.fix import CHOICE, CLASH, FAULT, NEW_CODE, OLD_CODE, SEVERITIES
from compatfix.core.tensors import listed
from compatfix.core.terminal import printable, show
from compatfix.core.versions import CORE, Stack, Unpinned
from compatfix.doctor.diagnosis import Diagnosis
from compatfix.doctor.recommendation import recommend

# For a fix id and "unpatched" or "patched": the verdict, and what was measured.
Proofs = dict[str, dict[str, tuple[str, str]]]

_IN_FULL, _NAMED = 2, 2  # how many bugs the short answer describes, and how many it names for each severity
_MORE_DETAIL = "`compatfix explain FIX_ID` gives a bug's symptom, and what apply() does about it."
_MORE = "Most bugs need a particular model or option. --all describes each of them."
_LOSSES = {
    "lost-work": "trained weights are lost",
    "wrong-training": "the model learns something else",
    "wrong-scale": "loss and gradient are off by a factor",
    "crash": "the run stops with an error",
    "waste": "time or memory is lost",
}


def as_json(
    stack: Stack, found: list[Diagnosis], proofs: Proofs, remarks: list[str], more: dict[str, Any] | None = None
) -> None:
    """Schema 1, described in docs/command-line.md. `more` is the answer about a run or a script."""
    packages = {name: version if isinstance(version, str) else None for name, version in stack.items()}
    report = {"schema": 1, "packages": packages, "fixes": [_entry(one, proofs) for one in found]}
    more = {"recommendation": recommend(stack, found)} if more is None else more
    print(json.dumps({**report, **more, "notes": list(map(printable, remarks))}, indent=2))


def _entry(diagnosis: Diagnosis, proofs: Proofs) -> dict[str, Any]:
    fix = diagnosis.fix
    entry = {
        "id": fix.id,
        "affected": diagnosis.affected,
        "severity": fix.severity,
        "summary": fix.summary,
        "kind": fix.kind,
        "only_if": fix.only_if,
        "mended": diagnosis.mended,
        "releases": fix.releases(),
        "fixed_in": diagnosis.fixed_in,
        "nearest_without": diagnosis.nearest,
        "upstream": fix.upstream,
        "note": printable(diagnosis.note),
    }
    if proof := proofs.get(fix.id):
        entry.update({mode: verdict for mode, (verdict, _) in proof.items()})
        entry["measured"] = {mode: measured for mode, (_, measured) in proof.items()}
        entry["stand_in"] = fix.stand_in
    return entry


def show_versions(stack: Stack) -> None:
    """The first line of an answer."""
    show(", ".join(named_version(name, version) for name, version in stack.items() if version or name in CORE))


def as_text(stack: Stack, found: list[Diagnosis], proofs: Proofs, remarks: list[str], detail: bool) -> None:
    """For a person."""
    show_versions(stack)
    for remark in remarks:
        show(f"Note: {remark}.", colour="yellow")
    print()
    show(_summary(stack, found, proofs), colour="bold")
    if advice := recommend(stack, found):
        show(advice, colour="bold")
    if detail:
        for title, members in _sections(found).items():
            print()
            show(title, colour="bold")
            for one in members:
                _show_fault(one, proofs.get(one.fix.id, {}))
    else:
        _show_briefly(found)
    last = [f"{one.fix.id}: {one.note}" for one in found if one.affected is False and one.note]
    if any(one.affected is not False and one.fix.kind != CHOICE for one in found):
        last.append(_MORE_DETAIL if detail else _MORE)
    if last:
        print()
    for sentence in last:
        show(sentence)


def _sections(found: list[Diagnosis]) -> dict[str, list[Diagnosis]]:
    """What the user must see to, and then what `apply()` does, worst first."""
    present = [one for one in found if one.affected]
    bugs = _bugs(found)
    sections = {"apply() does NOT fix these": [bug for bug in bugs if not bug.mended]}
    for severity in SEVERITIES:
        members = [bug for bug in bugs if bug.mended and bug.fix.severity == severity]
        sections[f"{severity}: {_LOSSES[severity]}"] = members
    sections["Only for code written for an earlier release"] = [one for one in present if one.fix.kind == OLD_CODE]
    sections["Only for code written for a later release"] = [one for one in present if one.fix.kind == NEW_CODE]
    sections["Debatable behaviour, which apply() leaves alone"] = [one for one in present if one.fix.kind == CHOICE]
    sections["May be affected"] = [one for one in found if one.affected is None and one.fix.kind != CHOICE]
    return {title: members for title, members in sections.items() if members}


def _bugs(found: list[Diagnosis]) -> list[Diagnosis]:
    return [one for one in found if one.affected and one.fix.kind in (FAULT, CLASH)]


def _show_briefly(found: list[Diagnosis]) -> None:
    """One screen: what the user must see to, and then a count of what `apply()` fixes."""
    bugs = _bugs(found)
    if remaining := [bug for bug in bugs if not bug.mended]:
        print()
        show("apply() does NOT fix these", colour="bold")
        for one in remaining[:_IN_FULL]:
            show(f"{one.fix.id} [{one.fix.severity}]: {one.fix.summary} {one.note}", 2, "red", 4)
        if rest := [one.fix.id for one in remaining[_IN_FULL:]]:
            show(f"Also {listed(rest, _NAMED)}.", 2, "red", 4)
    fixed = [one for one in found if one.affected and one.mended]
    if fixed:
        print()
        show("apply() fixes", colour="bold")
    for severity in SEVERITIES:
        members = [bug for bug in bugs if bug.mended and bug.fix.severity == severity]
        members.sort(key=lambda one: (not one.fixed_in, bool(one.fix.only_if)))  # first, what these versions add
        if members:
            show(f"{len(members)} {severity} ({_LOSSES[severity]})", 2)
            show(listed([member.fix.id for member in members], _NAMED), 6)
    if others := sum(one not in bugs for one in fixed):
        show(f"{others} that stop code written for another release", 2)


def named_version(name: str, version: str | Unpinned | None) -> str:
    """A package and what is known of its version."""
    return (
        f"{name} ({version.description})" if isinstance(version, Unpinned) else f"{name} {version or 'not installed'}"
    )


def _either(releases: dict[str, str]) -> str:
    return " or ".join(f"{name} {version}" for name, version in releases.items())


def _show_fault(diagnosis: Diagnosis, proof: dict[str, tuple[str, str]]) -> None:
    choice = diagnosis.fix.kind == CHOICE
    print()
    show(f"{diagnosis.fix.id} [{diagnosis.fix.severity}]", 2, "" if choice else "yellow" if diagnosis.mended else "red")
    show(
        f"{diagnosis.fix.summary} Only if {diagnosis.fix.only_if}." if diagnosis.fix.only_if else diagnosis.fix.summary,
        4,
    )
    facts = ["apply() fixes it." if diagnosis.mended else "apply() does NOT fix it."]
    if diagnosis.fix.kind == OLD_CODE:
        facts.append(f"Upstream changed this on purpose, in {diagnosis.fix.releases().rstrip('+')} and since.")
    elif diagnosis.fixed_in:
        facts.append(f"Fixed upstream in {_either(diagnosis.fixed_in)}.")
    elif diagnosis.affected:
        facts.append("Not fixed upstream.")
    if diagnosis.nearest != diagnosis.fixed_in and diagnosis.fix.kind != OLD_CODE:
        facts.append(f"Nearest release without it: {_either(diagnosis.nearest)}.")
    show(diagnosis.note if choice else " ".join([*facts, diagnosis.note]), 4)
    for mode, (verdict, measured) in proof.items():
        expected = verdict == ("fine" if mode == "patched" else "broken")
        label = "inconclusive, so not verified" if verdict == "inconclusive" else verdict
        show(
            f"{mode}: {label} ({measured})", 4, "green" if expected and mode == "patched" else "" if expected else "red"
        )
    if proof and diagnosis.fix.stand_in:
        show(f"Tested on substitute hardware: {diagnosis.fix.stand_in}.", 4)


def _summary(stack: Stack, found: list[Diagnosis], proofs: Proofs) -> str:
    found = [one for one in found if one.fix.kind != CHOICE]
    present = [one for one in found if one.affected]
    unsure = sum(one.affected is None for one in found)
    if not present and not unsure:
        return (
            "No known bug affects these versions."
            if stack.get("transformers")
            else "transformers is not installed, so there is nothing to fix."
        )
    parts = []
    if present:
        fixed, bugs = sum(one.mended for one in present), f"{len(present)} known bug{'s' * (len(present) > 1)}"
        parts.append(f"These versions have {bugs}, and apply() fixes {fixed}.")
    if unsure:
        parts.append(f"{unsure}{' more' * bool(present)} may be present: the versions do not tell.")
    if proofs:
        proved = sum((proof["unpatched"][0], proof["patched"][0]) == ("broken", "fine") for proof in proofs.values())
        parts.append(f"{proved} of {len(proofs)} were reproduced without the fix, and gone with it.")
    return " ".join(parts)
