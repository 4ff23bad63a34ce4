"""What a change of versions brings and removes, for a check in CI or before a commit."""

from __future__ import annotations

import os
import subprocess
from typing import Any, NamedTuple

from compatfix.core.fix import CHOICE
from compatfix.core.terminal import show
from compatfix.core.versions import Stack, caveats
from compatfix.doctor import output
from compatfix.doctor.diagnosis import Diagnosis, diagnose
from compatfix.doctor.pins import claims, formats
from compatfix.source import files

GIT = "git:"  # before a revision


class Change(NamedTuple):
    """`untested` has a sentence for each new version that is outside the tested releases."""

    old: Stack
    new: Stack
    brings: list[Diagnosis]
    removes: list[Diagnosis]
    untested: list[str]

    @property
    def unfixed(self) -> list[Diagnosis]:
        """The new bugs that are certain, and stay although the project has not asked for that."""
        return [bug for bug in self.brings if bug.remains]


def between(old: Stack, new: Stack) -> Change:
    """A bug is brought if it is more certain than before, and removed if it is gone."""
    certainty = {False: 0, None: 1, True: 2}
    pairs = [pair for pair in zip(diagnose(old), diagnose(new)) if pair[0].fix.kind != CHOICE]
    brings = [now for was, now in pairs if certainty[now.affected] > certainty[was.affected]]
    removes = [was for was, now in pairs if was.affected and now.affected is False]
    return Change(old, new, brings, removes, caveats(new))


def names_a_package(file: files.File) -> bool:
    """Whether there is anything to audit in it."""
    return not all(claim.guess for claim in formats.claims(file))


def stack_of(given: list[files.File]) -> Stack:
    """Empty if the files name no package, as before a project first uses one."""
    named = [claim for file in given if names_a_package(file) for claim in formats.claims(file)]
    return claims.resolve(named, []) if named else {}


def in_git(revision: str, path: str) -> files.File:
    """The file as it was committed; empty if it is new. What it includes is read from the working tree."""
    folder, name = os.path.split(path)

    def git(*words: str) -> bytes:
        try:
            return subprocess.run(["git", "-C", folder or os.curdir, *words], capture_output=True, check=True).stdout
        except (OSError, subprocess.CalledProcessError) as error:
            reason = getattr(error, "stderr", b"").decode(errors="replace").strip() or error
            raise files.BadInput(f"cannot read {path} at the revision {revision!r}: {reason}") from error

    if revision.startswith("-"):
        raise files.BadInput(f"{revision!r} is not a revision")
    is_there = (revision != "HEAD" or git("rev-list", "--all", "-1")) and git("ls-tree", revision, "--", name)
    return files.from_bytes(path, git("show", f"{revision}:./{name}")) if is_there else files.File("nothing.txt", "")


def as_json(change: Change) -> dict[str, Any]:
    """The key that `--baseline` adds to doctor's JSON."""
    ids = {name: [bug.fix.id for bug in getattr(change, name)] for name in ("brings", "removes", "unfixed")}
    packages = {name: version if isinstance(version, str) else None for name, version in change.old.items()}
    return {"baseline": {"packages": packages, **ids, "untested": change.untested}}


def as_text(change: Change, detail: bool) -> None:
    """For a person. Of the bugs that need nothing from them, only the ids, unless `detail` is asked for."""
    moved = [name for name in change.new if change.new[name] != change.old.get(name)]
    for name in moved:
        show(f"{output.named_version(name, change.old.get(name))} -> {output.named_version(name, change.new[name])}")
    for remark in change.untested:
        show(f"{remark}.", colour="red")
    others = [bug for bug in change.brings if not bug.remains]
    sections = {
        "New, and apply() does NOT fix": change.unfixed,
        "New, and apply() fixes": [bug for bug in others if bug.affected and bug.mended],
        "New, and excluded by this project": [bug for bug in others if bug.affected and not bug.mended],
        "May be new, since the versions are not pinned": [bug for bug in others if not bug.affected],
        "Gone": change.removes,
    }
    for title, bugs in sections.items():
        if bugs:
            show(f"{title} ({len(bugs)})", colour="bold")
        if detail or bugs is sections["New, and apply() does NOT fix"]:
            for bug in bugs:
                show(f"{bug.fix.id} [{bug.fix.severity}]: {bug.fix.summary} {bug.note * (title != 'Gone')}", 2, "", 4)
        elif bugs:
            show(", ".join(bug.fix.id for bug in bugs), 2)
    if not change.brings and not change.removes:
        show("The change brings and removes no known bug." if moved else "The versions are the same.")
