"""Every test of a stack runs in some environment of the matrix."""

import pytest

from tools import marks
from tools.stacks import Environment

TESTS = """
pytestmark = pytest.mark.on(transformers=("4.46.0",))
old = pytest.mark.on(transformers=(None, "5.0.0"))
CASES = [1, pytest.param(2, marks=pytest.mark.on(liger_kernel=()))]

@old
def test_old(): ...

@pytest.mark.parametrize("case", CASES)
def test_cases(case): ...
"""


def test_no_test_is_left_out_everywhere():
    assert marks.orphans() == []


@pytest.mark.parametrize(
    ("deps", "tests", "left_out"),
    [
        ("transformers==4.47.0 liger-kernel", "tests/stack", []),
        ("transformers==4.47.0", "tests/stack/test_a.py", ["test_cases"]),
        ("transformers==5.0.0 liger-kernel", "tests/stack", ["test_old"]),
        ("transformers==4.47.0 liger-kernel", 'tests/stack -k "not old"', ["test_old"]),
        ("transformers==4.47.0 liger-kernel", "tests/stack/test_a.py::test_cases", ["test_old"]),
        ("transformers==4.47.0 liger-kernel", "tests/stack/test_b.py", ["test_old", "test_cases", "test_cases"]),
        ("transformers==4.45.0 liger-kernel", "tests/stack", ["test_old", "test_cases", "test_cases"]),
    ],
)
def test_what_is_left_out(tmp_path, deps, tests, left_out):
    (tmp_path / "tests/stack").mkdir(parents=True)
    (tmp_path / "tests/stack/test_a.py").write_text(TESTS)
    found = marks.orphans([Environment("one", tuple(deps.split()), tests)], tmp_path)
    assert [line.split("::")[1].split()[0] for line in found] == left_out
