"""Writes docs/releases.md and its picture from what a sweep observed."""

from __future__ import annotations

from itertools import groupby
from pathlib import Path
from typing import Any

from compatfix.core import catalogue
from compatfix.core.fix import CHOICE, SERVICE, SEVERITIES

from .stacks import BOUNDARIES, EVERY_RELEASE

DOCS = Path(__file__).parents[1] / "docs"
_COLOURS = dict(zip(SEVERITIES, ("#7a0177", "#d7301f", "#fc8d59", "#2b8cbe", "#969696")))
_CELL, _ROW, _LEFT, _TOP = 6, 18, 216, 98
Measured = dict[str, Any]


def _broken(kept: Measured) -> list[str]:
    faults = (fix for fix in catalogue.records().values() if fix.kind not in (CHOICE, SERVICE))
    return [fix.id for fix in faults if kept["results"].get(f"{fix.id} unpatched", [""])[0] == "broken"]


def _picture(releases: list[Measured]) -> str:
    faults = [set(_broken(kept)) for kept in releases]
    fixes = [fix for fix in catalogue.records().values() if any(fix.id in found for found in faults)]
    fixes.sort(key=lambda fix: list(SEVERITIES).index(fix.severity))
    width, height = _LEFT + _CELL * len(releases) + 12, _TOP + _ROW * (len(fixes) + 1) + 8
    parts = [f'<rect width="{width}" height="{height}" fill="#fff"/>']
    first, newest = (releases[end]["stack"]["transformers"] for end in (0, -1))
    covers = (
        f"The bugs that a probe showed on each of {len(releases)} transformers releases, {first} to {newest}, "
        "without compatfix, on a CPU"
    )
    parts.append(f'<text x="8" y="18" font-size="14" font-weight="bold">{covers}</text>')
    for place, (severity, colour) in enumerate(_COLOURS.items()):
        x = _LEFT + 120 * place
        parts.append(f'<rect x="{x}" y="32" width="12" height="12" fill="{colour}"/>')
        parts.append(f'<text x="{x + 16}" y="42">{severity}</text>')
    for row, fix in enumerate(fixes):
        y, column = _TOP + _ROW * row, 0
        label = fix.id if fix.packages == ["transformers"] else f"* {fix.id}"
        parts.append(f'<text x="{_LEFT - 6}" y="{y + 12}" text-anchor="end">{label}</text>')
        for broken, run in groupby(fix.id in found for found in faults):
            length = len(list(run))
            box = f'x="{_LEFT + _CELL * column}" y="{y + 1}" width="{_CELL * length}" height="{_ROW - 3}"'
            parts.append(f'<rect {box} fill="{_COLOURS[fix.severity] if broken else "#f3f3f3"}"/>')
            column += length
    column, labelled = 0, -2
    for minor, run_of_minor in groupby(kept["stack"]["transformers"].rpartition(".")[0] for kept in releases):
        x = _LEFT + _CELL * column
        parts.append(f'<path d="M{x} {_TOP}V{height - 8 - _ROW}" stroke="#fff"/>')
        if column - labelled >= 2 and column < len(releases) - 3:  # the rest would run into the newest's label
            parts.append(f'<text transform="translate({x + 8} {_TOP - 4}) rotate(-90)" font-size="10">{minor}</text>')
            labelled = column
        column += len(list(run_of_minor))
    turned = f'transform="translate({_LEFT + _CELL * len(releases) + 1} {_TOP - 4}) rotate(-90)"'
    parts.append(f'<text {turned} font-size="11" font-weight="bold">{newest}</text>')
    parts.append(f'<text x="{_LEFT - 6}" y="{_TOP - 8}" text-anchor="end" font-weight="bold">transformers</text>')
    footnote = "* depends on accelerate or torch. Bugs of TRL, PEFT and XLA are not drawn. Run compatfix doctor."
    parts.append(f'<text x="{_LEFT}" y="{height - 10}">{footnote}</text>')
    frame = f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" fill="#222"'
    title = "<title>The bugs of each transformers release</title>"
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', title, *parts, "</svg>\n"])


def _release_rows(releases: list[Measured]) -> list[str]:
    rows, before = [], list[str]()
    for (accelerate, found), run in groupby(releases, lambda kept: (kept["stack"]["accelerate"], _broken(kept))):
        versions = [kept["stack"]["transformers"] for kept in run]
        span = versions[0] + (f" to {versions[-1]}" if len(versions) > 1 else "")
        changes = ([one for one in found if one not in before], [one for one in before if one not in found])
        cells = [span, accelerate, str(len(found)), *(", ".join(f"`{one}`" for one in ids) for ids in changes)]
        rows.append(f"| {' | '.join(cells)} |")
        before = found
    return rows


def _boundary_rows(boundaries: list[Measured]) -> list[str]:
    rows = []
    for fix in catalogue.records().values():
        for kept in boundaries:
            if f"{fix.id} unpatched" in kept["results"]:
                stack = ", ".join(f"{name} {version}" for name, version in kept["stack"].items() if version)
                verdicts = [
                    kept["results"].get(f"{fix.id} {mode}", ["no patch"])[0] for mode in ("unpatched", "patched")
                ]
                rows.append(f"| `{fix.id}` | {stack} | {' | '.join(verdicts)} |")
    return rows


def write(releases: list[Measured], boundaries: list[Measured]) -> None:
    """Write both files."""
    runs = sum(len(kept["results"]) for kept in releases + boundaries)
    torch, partial = releases[0]["stack"]["torch"], len(releases + boundaries) < len(EVERY_RELEASE + BOUNDARIES)
    page = [
        "# Bugs by release",
        "",
        "<!-- Written by `python -m tools.sweep`. -->",
        "",
        "![The bugs of each transformers release](releases.svg)",
        "",
        "A coloured cell is a probe that failed on the unpatched release and passed with `apply()`. The sweep ran",
        f"{len(releases)} of the {len(EVERY_RELEASE)} supported transformers releases, on the CPU with torch {torch}",
        f"and an accelerate of their time, and {len(boundaries)} of {len(BOUNDARIES)} stacks at other boundaries.",
        *["Only those are drawn and listed. A range in the table gives the first and last that were run."] * partial,
        f"All {runs} probe runs agree with the ranges in [the table of fixes](fixes.md). For your own combination,",
        "run `compatfix doctor`. [Development](development.md#the-sweep) says how to repeat the sweep.",
        "",
        "## What each release changes",
        "",
        "| transformers | accelerate | bugs | new | gone |",
        "| --- | --- | --- | --- | --- |",
        *_release_rows(releases),
        "",
        "## The other packages' boundaries",
        "",
        "| fix | stack | unpatched | patched |",
        "| --- | --- | --- | --- |",
        *_boundary_rows(boundaries),
    ]
    (DOCS / "releases.md").write_text("\n".join(page) + "\n")
    (DOCS / "releases.svg").write_text(_picture(releases))
