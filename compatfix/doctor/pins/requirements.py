"""pip's requirements format, which `pip freeze` writes too."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator

from packaging.requirements import InvalidRequirement, Requirement

from compatfix.core.versions import parse
from compatfix.doctor.pins.claims import CHECKOUT, Claim, of_specifier, package_named
from compatfix.source.files import BadInput, File, read

_MAX_DEPTH, _MAX_LINE, _MAX_LISTED = 50, 100_000, 5_000
_COMMENT = re.compile(r"(^|\s)#.*")
_VARIABLE = re.compile(r"\$\{([A-Z0-9_]+)\}")
_OPTION = re.compile(r"(--[a-z-]+|-[a-zA-Z])[\s=]*(.*)")
_OPTIONS = """
    -r --requirement -c --constraint -e --editable -i --index-url --pypi-url --extra-index-url --no-index -f
    --find-links -Z --no-binary --only-binary --prefer-binary --require-hashes --pre --trusted-host --use-feature
    --all-releases --only-final --no-deps --index-strategy --torch-backend --no-build-isolation --no-cache-dir
"""
_LINE_OPTIONS = re.compile(r"\s(--[a-z]|-[Cfi]\s).*")
_TOOL_REMARK = re.compile(r"(WARNING|DEPRECATION|warning): |\[notice\] |Using Python \d")
_NAME = re.compile(r"[A-Za-z][\w.-]{0,40}(?=\s*[=<>~!\[@])")
# Also what pip freeze prints for a system package with a version from before the standard.
_PLAIN = re.compile(r"([\w.-]+)( ?([=!<>~]=|[<>]) ?\d[\w.+~:*-]*(, ?([=!<>~]=|[<>]) ?\d[\w.*]*){0,9})?")
_EDITABLE_REMARK = re.compile(r"\s*#+ Editable [^(]{0,80}\(([\w.-]+)==([^)\s]+)\)")
_REVISION = re.compile(r"(://[^/]*/[^@]*)@.*")
_LOCATION = re.compile(r"[\w+.-]+://|git\+|file:|[./~\\$]|[A-Za-z]:[\\/]|[\w.-]+[/\\]|[^\s@]+\.(whl|zip|tar\.gz)\b")


def claims(file: File) -> Iterator[Claim]:
    """What the file and those that it includes say."""
    return _claims(file, (os.path.realpath(file.name),), False, set())


def of_strings(file: File, lines: Iterable[str], optional: bool = False) -> Iterator[Claim]:
    """For requirements that a file of another format holds."""
    distinct = dict.fromkeys(lines)
    if len(distinct) > _MAX_LISTED:
        raise BadInput(f"{file.name} lists more than the limit of {_MAX_LISTED:,} requirements")
    for line in distinct:
        if not _is_foreign(line.strip()):
            where = file.place_of(line)
            for claim in _of_line(file, _COMMENT.sub("", line).strip(), where, (), False, set()):
                yield claim._replace(optional=optional)


def editables(file: File) -> dict[str, Claim]:
    """`pip freeze` gives the version of an editable install in a comment, and then only its folder."""
    remarks = ((number, _EDITABLE_REMARK.match(line)) for number, line in enumerate(file.lines, 1))
    return {
        package: of_specifier(package, file.at(number), f"=={remark[2]}")
        for number, remark in remarks
        if remark and (package := package_named(remark[1]))
    }


def _logical_lines(file: File) -> Iterator[tuple[str, str]]:
    start, parts = 0, []
    for number, line in enumerate([*file.within_line_limit().lines, ""], 1):
        start = start or number
        line = "" if line.lstrip().startswith("#") else line.rstrip()
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            if text := _COMMENT.sub("", "".join(parts)).strip():
                yield file.at(start), text
            start, parts = 0, []


def _is_foreign(line: str) -> bool:
    """Most lines are plainly about other packages, and need no parser."""
    plain = _PLAIN.fullmatch(line)
    if not plain or line.startswith("-") or line.endswith((".whl", ".zip", ".tar.gz")):
        return False
    return not package_named(plain[1])


def _claims(file: File, chain: tuple[str, ...], constraint: bool, seen: set[tuple[str, bool]]) -> Iterator[Claim]:
    editable, lines = editables(file), set()
    yield from editable.values()
    for where, line in _logical_lines(file):
        if line not in lines and not _is_foreign(line):
            lines.add(line)
            found = _of_line(file, line, where, chain, constraint, seen)
            yield from (one for one in found if not (one.hidden and one.package in editable))


def _of_line(
    file: File, line: str, where: str, chain: tuple[str, ...], constraint: bool, seen: set[tuple[str, bool]]
) -> Iterator[Claim]:
    if len(line) > _MAX_LINE:
        raise BadInput(f"{where}: the line is longer than {_MAX_LINE} characters")
    line = _VARIABLE.sub(lambda name: os.environ.get(name[1]) or name[0], line)
    option, value = _option(line, where)
    if option in ("-r", "--requirement", "-c", "--constraint"):
        limits = constraint or option in ("-c", "--constraint")
        path = _included_path(file, value, where, chain)
        if (key := (os.path.realpath(path), limits)) not in seen:
            seen.add(key)
            yield from _claims(read(path, where), (*chain, key[0]), limits, seen)
    elif option in ("", "-e", "--editable") and value and not _TOOL_REMARK.match(value):
        claim = of_requirement(value, where, editable=bool(option))
        yield from [claim._replace(constraint=constraint)] if claim else []


def _option(line: str, where: str) -> tuple[str, str]:
    """The option that a line starts with, or "", and the rest. As in pip, an option may be cut short."""
    option = _OPTION.fullmatch(line)
    if not option:
        return "", line
    known = _OPTIONS.split()
    meant = [option[1]] if option[1] in known else [one for one in known if one.startswith(option[1])]
    if len(meant) != 1:
        raise BadInput(f"{where}: {option[1][:40]} is not an option of a requirements file")
    return meant[0], option[2]


def _included_path(file: File, target: str, where: str, chain: tuple[str, ...]) -> str:
    target = target.strip("\"'")
    if not target or "://" in target or re.search(r":\S*@", target):
        raise BadInput(f"{where}: an include must name a local file, because the audit is offline")
    path = file.beside(target)
    if os.path.realpath(path) in chain:
        raise BadInput(f"{where}: the includes form a cycle through {target}")
    if len(chain) > _MAX_DEPTH:
        raise BadInput(f"{where}: includes are nested more than {_MAX_DEPTH} deep")
    return path


def of_requirement(line: str, where: str, editable: bool = False) -> Claim | None:
    """What one requirement, URL or path says, if it is about one of the packages."""
    line = _LINE_OPTIONS.sub("", line).strip()
    if _LOCATION.match(line):
        return _located(line, where)
    name = _NAME.match(line)
    if name and re.search(r"\$[{(\w]|\{\w", line.partition("@")[0]):
        package = package_named(name[0])
        return Claim(package, where, hidden="left to a variable that is not set") if package else None
    try:
        requirement = Requirement(line)
        applies = requirement.marker is None or requirement.marker.evaluate({"extra": ""})
    except (InvalidRequirement, ValueError, RecursionError) as error:
        # The line itself is not shown: a mistyped one can hold a password that no pattern would find.
        about = f" for {name[0]}" if name else ""
        raise BadInput(f"{where}: not a valid requirement{about}; expected a form like name==1.2.3") from error
    package = package_named(requirement.name)
    if package is None:
        return None
    if requirement.url or editable:
        located = _located(requirement.url or line, where)
        version = located.version if located else ""
        return Claim(package, where, version, hidden="" if version else CHECKOUT, conditional=not applies)
    return of_specifier(package, where, str(requirement.specifier))._replace(conditional=not applies)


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
            return Claim(package, where, hidden=CHECKOUT)
        if "://" not in location or location.startswith("file:"):
            break
    return None
