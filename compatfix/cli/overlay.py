"""Other releases laid over this environment, which stays as it is. uv resolves and installs them."""

from __future__ import annotations

import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
from contextlib import suppress
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from compatfix.core import versions
from compatfix.errors import CompatfixError

_MOST_RELEASES = 400


class Pin(NamedTuple):
    """One package to install. uv does not always tell the version of one that comes from a `url`."""

    name: str
    version: str = ""
    url: str = ""

    @classmethod
    def parse(cls, line: str) -> Pin:
        """From uv's `name==version`, `name @ url`, or, if it has the package cached, `name==version (from url)`."""
        pinned, _, cached = line.partition(" (from ")
        pinned, _, url = pinned.partition(" @ ")
        name, _, version = pinned.partition("==")
        return cls(canonicalize_name(name), version, url or cached.removesuffix(")"))

    def __str__(self) -> str:
        return f"{self.name} @ {self.url}" if self.url else f"{self.name}=={self.version}"


def _uv(*words: str, given: str = "") -> subprocess.CompletedProcess[str]:
    program = shutil.which("uv", path=sysconfig.get_path("scripts")) or shutil.which("uv")
    if program is None:
        raise CompatfixError("`try` needs uv, which is the extra `compatfix[try]`. Install it with: pip install uv")
    command = [program, "pip", *words, "--python", sys.executable, "--color", "never"]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(command, input=given, capture_output=True, text=True, env=environment)


def _or_refuse(done: subprocess.CompletedProcess[str], requirements: list[str]) -> subprocess.CompletedProcess[str]:
    if done.returncode:
        reason = " ".join(line.strip() for line in done.stderr.splitlines() if not line.startswith("Using Python"))
        raise CompatfixError(
            f"cannot install {' '.join(requirements)} in a temporary folder over this environment. uv says: "
            f"{reason[-600:]}"
        )
    return done


def _planned(done: subprocess.CompletedProcess[str]) -> list[Pin]:
    return [Pin.parse(line[2:]) for line in map(str.strip, done.stderr.splitlines()) if line.startswith("+ ")]


def _ruling_out(pins: list[Pin]) -> set[str]:
    """The installed packages that require another version than one of these."""
    planned, found = {pin.name: pin.version for pin in pins if pin.version}, set[str]()
    for package in importlib.metadata.distributions():
        for line in package.requires or ():
            with suppress(InvalidRequirement):
                needed = Requirement(line)
                version = planned.get(canonicalize_name(needed.name))
                applies = not needed.marker or needed.marker.evaluate({"extra": ""})
                if version and applies and not needed.specifier.contains(version, prereleases=True):
                    found.add(canonicalize_name(package.metadata["Name"]))
    return found


def changes(requirements: list[str], keeps_torch: bool) -> list[Pin]:
    """The pins that installing these would add or change.

    uv looks only at what it is asked for. If that moves a dependency, such as huggingface-hub, out of the range of
    another installed package, such as datasets, that package moves too where it can.
    """
    torch = versions.from_metadata("torch") if keeps_torch else None
    asked = [*requirements, *([f"torch=={torch}"] if torch else [])]
    install = ("install", "--dry-run", "--break-system-packages", *asked)
    pins = _planned(_or_refuse(_uv(*install), requirements))
    named = {canonicalize_name(Requirement(one).name) for one in asked}
    if broken := _ruling_out([pin for pin in pins if pin.name not in named]) - named - {pin.name for pin in pins}:
        done = _uv(*install, *sorted(broken))
        return pins if done.returncode else _planned(done)
    return pins


def install(pins: list[Pin], folder: str) -> None:
    """Into a folder that is to come first on the path."""
    if wanted := list(map(str, pins)):
        _or_refuse(_uv("install", "--no-deps", "--target", folder, *wanted), wanted)


def releases_between(package: str, start: Version, end: Version) -> list[Version]:
    """From the first after `start` to `end`, upwards or downwards. uv only gives the newest below a bound."""
    low, high = sorted((start, end))
    found: list[Version] = []
    while len(found) < _MOST_RELEASES:
        done = _uv("compile", "--no-deps", "--no-header", "--no-annotate", "-", given=f"{package}>{low},<{high}")
        pins = [line.partition("==")[2] for line in done.stdout.splitlines() if "==" in line]
        if done.returncode or not pins:
            break
        high = Version(pins[0])
        found += [] if high.is_prerelease else [high]
    return [*sorted(found, reverse=end < start), end]
