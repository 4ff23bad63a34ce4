"""The records are whole, and the docs that are made from them are current."""

import re
from pathlib import Path

import pytest

from compatfix.core import catalogue
from compatfix.core.fix import SEVERITIES
from compatfix.core.releases import RELEASES
from tools import fix_table, tox_file

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("fix", catalogue.records().values(), ids=lambda fix: fix.id)
def test_record(fix):
    assert (ROOT / (catalogue.PROBES[fix.id].replace(".", "/") + ".py")).is_file()
    assert fix.severity in SEVERITIES and set(fix.requires) <= set(catalogue.INDEX)
    assert bool(fix.advice) == bool(fix.beyond_repair or not fix.hooks)
    for package, span in (pair for spans in fix.affects for pair in spans.items()):
        assert not span.fixed or span.fixed in RELEASES.get(package, [span.fixed])


def test_every_fix_module_is_in_the_catalogue():
    files = [path for path in (ROOT / "compatfix" / "fixes").rglob("*.py") if "\nFIX = " in path.read_text()]
    assert len(files) == len(catalogue.INDEX)


def test_the_tox_file_is_current():
    assert tox_file.FILE.read_text() == tox_file.text(), "run: python -m tools.tox_file"


def test_the_index_is_current():
    entries = {fix_id: catalogue.entry(fix) for fix_id, fix in catalogue.records().items()}
    outlines = {fix_id: catalogue.entry(fix) for fix_id, fix in catalogue.INDEX.items()}
    assert outlines == entries, "run: python -m tools.fix_table"


def test_the_table_of_fixes_is_current():
    assert fix_table.PAGE.read_text() == fix_table.text(), "run: python -m tools.fix_table"


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda page: page.name
)
def test_links_between_pages_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / target if target else page).read_text(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]
