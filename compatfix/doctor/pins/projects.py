"""pyproject.toml as the standards, Poetry, uv, PDM, Hatch and pixi write it; Pipfile; pixi.toml."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from compatfix.core.versions import release
from compatfix.doctor.pins import conda, requirements
from compatfix.doctor.pins.claims import CHECKOUT, Claim, as_alternatives, checked, of_specifier, package_named
from compatfix.source.documents import strings, table
from compatfix.source.files import File, read

TABLES = {"project", "dependency-groups", "tool", "build-system", "packages", "dependencies", "pypi-dependencies"}
_ELSEWHERE = {"git", "path", "file", "workspace"}
_CLAUSE = re.compile(r"(\^|~=?|[<>!=]=?=?)?\s*([\w*][^\s,<>]*)")


def claims(file: File, document: dict[str, Any]) -> Iterator[Claim]:
    """What the project asks for. What only builds it is left out."""
    project, tool = table(document, "project"), table(document, "tool")
    uv = table(tool, "uv")
    overrides = list(requirements.of_strings(file, strings(uv.get("override-dependencies"))))
    for one in (*_listed(file, document), *_mapped(file, document)):
        yield next((other for other in overrides if other.package == one.package), one)
    limits = requirements.of_strings(file, strings(uv.get("constraint-dependencies")))
    yield from (one._replace(constraint=True) for one in (*limits, *overrides))
    for name, source in table(uv, "sources").items():
        if (package := package_named(name)) and _ELSEWHERE & table(source).keys():
            yield Claim(package, file.place_of(name), hidden=CHECKOUT, constraint=True)
    if "dependencies" in strings(project.get("dynamic")):
        for path in strings(table(tool, "setuptools", "dynamic", "dependencies").get("file")):
            yield from requirements.claims(read(file.beside(path), file.place_of(path)))


def _listed(file: File, document: dict[str, Any]) -> Iterator[Claim]:
    """Lists of requirements."""
    project, tool = table(document, "project"), table(document, "tool")
    yield from requirements.of_strings(file, strings(project.get("dependencies")))
    groups = [
        *table(project, "optional-dependencies").values(),
        *table(document, "dependency-groups").values(),
        *table(tool, "pdm", "dev-dependencies").values(),
        *(table(one).get("dependencies") for one in table(tool, "hatch", "envs").values()),
        table(tool, "uv").get("dev-dependencies"),
    ]
    yield from requirements.of_strings(file, (line for group in groups for line in strings(group)), optional=True)


def _mapped(file: File, document: dict[str, Any]) -> Iterator[Claim]:
    """Tables from a name to a range."""
    poetry, pixi = table(document, "tool", "poetry"), table(document, "tool", "pixi") or document
    features = list(table(pixi, "feature").values())
    required = [table(poetry, "dependencies"), table(document, "packages"), table(pixi, "pypi-dependencies")]
    optional = [
        table(poetry, "dev-dependencies"),
        table(document, "dev-packages"),
        *(table(group, "dependencies") for group in table(poetry, "group").values()),
        *(table(feature, "pypi-dependencies") for feature in features),
    ]
    for is_optional, groups in ((False, required), (True, optional)):
        for name, value in (pair for group in groups for pair in group.items()):
            if package := package_named(name):
                entries = value if isinstance(value, list) else [value]
                found = as_alternatives(one for entry in entries for one in _of_entry(file, name, package, entry))
                yield from (one._replace(optional=is_optional) for one in found)
    for owner in (pixi, *features):
        for name, value in table(owner, "dependencies").items():
            wanted = "".join(strings(table(value).get("version", value)))
            if claim := conda.of_spec(f"{name} {wanted}", file.name):
                yield claim._replace(optional=owner is not pixi)


def _of_entry(file: File, name: str, package: str, entry: object) -> Iterator[Claim]:
    where = file.place_of(f"{name} =")
    if url := "".join(strings(table(entry).get("url"))):
        yield requirements.of_requirement(f"{name} @ {url}", where) or Claim(package, where, hidden=CHECKOUT)
    elif _ELSEWHERE & table(entry).keys():
        yield Claim(package, where, hidden=CHECKOUT)
    else:
        for alternative in re.split(r"\|\|?", "".join(strings(table(entry).get("version", entry)))):
            yield of_range(package, alternative, where)


def of_range(package: str, wanted: str, where: str) -> Claim:
    """For a range as Poetry writes it."""
    clauses = (_standard(operator, version, where) for operator, version in _CLAUSE.findall(wanted))
    return of_specifier(package, where, ",".join(filter(None, clauses)))


def _standard(operator: str, version: str, where: str) -> str:
    """One clause of Poetry's in pip's notation."""
    if version == "*":
        return ""
    if operator not in ("^", "~"):
        return f"{'==' if operator in ('', '=') else operator}{version}"
    numbers = release(checked(version, where))[: version.count(".") + 1]
    first_nonzero = next((place for place, number in enumerate(numbers) if number), len(numbers) - 1)
    place = first_nonzero if operator == "^" else min(1, len(numbers) - 1)
    return f">={version},<{'.'.join(map(str, (*numbers[:place], numbers[place] + 1)))}"
