"""pip's requirements format, which `pip freeze` writes too."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from packaging.requirements import InvalidRequirement, Requirement

from compatfix.core.versions import parse
from compatfix.doctor.sources.claims import Claim, package_named
from compatfix.doctor.sources.files import BadInput, File, read

_MAX_DEPTH, _MAX_LINE = 50, 100_000
_COMMENT = re.compile(r"(^|\s)#.*")
_INCLUDE = re.compile(r"(?:(-[rc])\s*|(--requirement|--constraint)[\s=]+)(.*)")
_EDITABLE = re.compile(r"(?:-e\s*|--editable[\s=]+)(.+)")
_OPTION = re.compile(
    r"(-[ifZ]|--(index-url|extra-index-url|no-index|find-links|no-binary|only-binary|prefer-binary|require-hashes"
    r"|pre|trusted-host|use-feature|all-releases|only-final|no-deps|index-strategy|torch-backend)\b)"
)
_LINE_OPTIONS = re.compile(r"\s(--[a-z]|-[Cfi]\s).*")
_TOOL_REMARK = re.compile(r"(WARNING|DEPRECATION|warning): |\[notice\] |Using Python \d")
_REVISION = re.compile(r"(://[^/]*/[^@]*)@.*")
_LOCATION = re.compile(r"[\w+.-]+://|git\+|file:|[./~\\$]|[A-Za-z]:[\\/]|[\w.-]+[/\\]|[^\s@]+\.(whl|zip|tar\.gz)\b")


def claims(file: File) -> list[Claim]:
    """What the file and those that it includes say."""
    return list(_claims(file, (os.path.realpath(file.name),), False, set()))


def _logical_lines(file: File) -> Iterator[tuple[str, str]]:
    start, parts = 0, []
    for number, line in enumerate([*file.lines, ""], 1):
        start = start or number
        line = "" if line.lstrip().startswith("#") else line.rstrip()
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            if text := _COMMENT.sub("", "".join(parts)).strip():
                yield file.at(start), text
            start, parts = 0, []


def _claims(file: File, chain: tuple[str, ...], constraint: bool, seen: set[tuple[str, bool]]) -> Iterator[Claim]:
    for where, line in _logical_lines(file):
        if len(line) > _MAX_LINE:
            raise BadInput(f"{where}: the line is longer than {_MAX_LINE} characters")
        if include := _INCLUDE.fullmatch(line):
            limits = constraint or (include[1] or include[2]) in ("-c", "--constraint")
            path = _included_path(file, include[3], where, chain)
            if (key := (os.path.realpath(path), limits)) not in seen:
                seen.add(key)
                yield from _claims(read(path, where), (*chain, key[0]), limits, seen)
        elif not _OPTION.match(line) and not _TOOL_REMARK.match(line) and (claim := _claim(line, where)):
            yield claim._replace(constraint=constraint)


def _included_path(file: File, target: str, where: str, chain: tuple[str, ...]) -> str:
    target = target.strip("\"'")
    if not target or "://" in target or re.search(r":\S*@", target):
        raise BadInput(f"{where}: an include must name a local file, because the audit is offline")
    path = os.path.join(os.path.dirname(file.name) or os.curdir, target.replace("\\", "/"))
    if os.path.realpath(path) in chain:
        raise BadInput(f"{where}: the includes form a cycle through {target}")
    if len(chain) > _MAX_DEPTH:
        raise BadInput(f"{where}: includes are nested more than {_MAX_DEPTH} deep")
    return path


def _claim(line: str, where: str) -> Claim | None:
    editable = _EDITABLE.fullmatch(line)
    line = _LINE_OPTIONS.sub("", editable[1] if editable else line).strip()
    if _LOCATION.match(line):
        return _located(line, where)
    try:
        requirement = Requirement(line)
        applies = requirement.marker is None or requirement.marker.evaluate({"extra": ""})
    except (InvalidRequirement, ValueError, RecursionError) as error:
        # The line itself is not shown: a mistyped one can hold a password that no pattern would find.
        name = re.match(r"[A-Za-z][\w.-]{0,40}(?=\s*[=<>~!\[])", line)
        if name and not package_named(name[0]) and re.fullmatch(r"[\w.-]+==\d[\w.+~:-]*", line):
            return None  # a system package with a version from before the standard, as pip freeze prints it
        about = f" for {name[0]}" if name else ""
        raise BadInput(f"{where}: not a valid requirement{about}; expected a form like name==1.2.3") from error
    package = package_named(requirement.name)
    if package is None:
        return None
    claim = Claim(package, where, conditional=not applies)
    if requirement.url or editable:
        located = _located(requirement.url or line, where)
        return claim._replace(version=located.version) if located and located.version else _hidden(claim)
    for one in requirement.specifier:
        if one.operator in ("==", "===") and parse(one.version):
            return claim._replace(version=one.version)
    return claim._replace(specifier=str(requirement.specifier))


def _hidden(claim: Claim) -> Claim:
    return claim._replace(source="a URL or folder")


def _located(location: str, where: str) -> Claim | None:
    """A URL or path. A wheel's name gives its version; anything else only hints at the package."""
    if egg := re.search(r"[#&]egg=([\w.-]+)", location):
        names = [egg[1]]
    else:
        names = re.split(r"[/\\]", re.split(r"[#?;\[]", _REVISION.sub(r"\1", location))[0].strip())[::-1]
    wheel = re.fullmatch(r"([\w.]+)-([^-]+)-.+\.whl", names[0].replace("%2B", "+").replace("%2b", "+"))
    if wheel:
        package = package_named(wheel[1])
        return Claim(package, where, version=wheel[2]) if package and parse(wheel[2]) else None
    # An archive or a branch can follow the repository's name in a URL; a local path ends with it.
    for name in names if "://" in location and not location.startswith("file:") else filter(None, names[:2]):
        if package := package_named(re.split(r"\.git$|-\d", name)[0]):
            return _hidden(Claim(package, where))
        if "://" not in location or location.startswith("file:"):
            break
    return None
