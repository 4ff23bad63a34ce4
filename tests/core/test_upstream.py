"""The runner of upstream's tests, on a suite that is written here."""

import subprocess
import sys

import pytest

from compatfix import CompatfixError
from compatfix.core import catalogue
from tools.upstream import comparing, fetching, suites

SUITE = """
import sys
import pytest
patched = "compatfix.core.activation" in sys.modules

def test_unharmed(): ...
def test_broken_anyway(): assert False
def test_harmed(): assert not patched, "it is patched"
@pytest.mark.parametrize("case", [1])
def test_the_fault(case): assert not patched
@pytest.mark.skipif(patched, reason="hidden")
def test_hidden(): ...
"""


@pytest.fixture
def checkout(tmp_path):
    (tmp_path / "checkout/tests").mkdir(parents=True)
    (tmp_path / "checkout/tests/test_a.py").write_text(SUITE)
    return tmp_path / "checkout"


def test_only_a_test_that_passes_stock_and_asserts_no_fault_counts_as_harm(checkout, tmp_path, monkeypatch):
    monkeypatch.setitem(suites.ASSERT_A_FAULT, "::test_the_fault", "watch")
    suite = suites.Suite("trl", "test_*.py", "test", False)
    fetching.tests(suite, "1.0.0", str(checkout), tmp_path / "run")
    sides = (comparing.outcomes(sys.executable, tmp_path / "run", suite, patched) for patched in (False, True))
    found = comparing.compare(*sides)
    assert (found.passing, found.mended) == (4, {"tests.test_a::test_the_fault[1]": "watch"})
    assert found.harmed == {
        "tests.test_a::test_harmed": "AssertionError: it is patched",
        "tests.test_a::test_hidden": "hidden",
    }


def test_a_git_directory_gives_the_tests_of_the_releases_tag(checkout, tmp_path):
    for words in ("init", "add .", "-c user.name=a -c user.email=a@example.org commit -m a", "tag v1.0.0"):
        subprocess.run(["git", "-C", checkout, *words.split()], check=True, capture_output=True)
    fetching.tests(suites.SUITES["trl"], "1.0.0", str(checkout / ".git"), tmp_path / "run")
    assert (tmp_path / "run/tests/test_a.py").read_text() == SUITE
    with pytest.raises(CompatfixError, match=r"git failed.*v2\.0\.0"):
        fetching.tests(suites.SUITES["trl"], "2.0.0", str(checkout / ".git"), tmp_path / "run")


def test_each_listed_test_names_a_fix():
    assert {*suites.ASSERT_A_FAULT.values()} <= catalogue.INDEX.keys()
