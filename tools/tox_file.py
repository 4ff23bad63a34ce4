"""Writes the environments of tox.ini from `stacks.ENVIRONMENTS`: python -m tools.tox_file"""

from __future__ import annotations

from pathlib import Path

from .stacks import ENVIRONMENTS, WEEKLY, Environment

FILE = Path(__file__).parents[1] / "tox.ini"
_MARK = "# From here on the file is written by `python -m tools.tox_file`, from tools/stacks.py.\n"


def _section(environment: Environment) -> list[str]:
    return [
        "",
        f"[testenv:{environment.name}]",
        "deps =",
        *(f"    {one}" for one in ("{[testenv]deps}", *environment.deps)),
        *[f"commands_pre = python -m pip install --quiet --no-deps {environment.alone}"] * bool(environment.alone),
        f"commands = {environment.command or f'pytest -q {environment.tests} {{posargs}}'}",
    ]


def text() -> str:
    """The file: what stands before the mark, and the environments."""
    lines = ["[environments]", "names =", *(f"    {one.name}" for one in ENVIRONMENTS)]
    lines += [line for one in ENVIRONMENTS + WEEKLY for line in _section(one)]
    return FILE.read_text().partition(_MARK)[0] + _MARK + "\n".join(lines) + "\n"


if __name__ == "__main__":
    FILE.write_text(text())
