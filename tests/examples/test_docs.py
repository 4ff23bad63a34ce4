"""Every `console` block of the docs is run, and must print what it shows. `...` stands for any text.

A command must exit with 0, unless `echo $?` follows it.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BLOCKS = {
    f"{page.stem}-{number}": block
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, block in enumerate(re.findall(r"^```console\n(.*?)^```", page.read_text(), re.M | re.S), 1)
}
PROGRAMS = {"python": [sys.executable], "compatfix": [sys.executable, "-m", "compatfix"]}


def pattern(shown):
    parts = (r"\s+".join(map(re.escape, part.split())) for part in shown.split("..."))
    return re.compile(r"\s*" + ".*".join(parts) + r"\s*", re.S)


def test_each_symptom_has_an_example():
    symptoms = (ROOT / "docs" / "troubleshooting.md").read_text().count("\n## ")
    assert sum(name.startswith("troubleshooting") for name in BLOCKS) == symptoms > 0


@pytest.mark.parametrize("name", BLOCKS)
def test_an_example_prints_what_the_docs_show(name, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    environment = {**os.environ, "COLUMNS": "80", "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    environment.update(CUDA_VISIBLE_DEVICES="", HF_HUB_VERBOSITY="error", PYTHONWARNINGS="ignore")
    status = 0
    for step in re.split(r"^\$ ", BLOCKS[name], flags=re.M)[1:]:
        command, _, shown = step.partition("\n")
        assert status == (int(shown) if command == "echo $?" else 0), f"before $ {command}"
        if command == "echo $?":
            status = 0
            continue
        program, *words = shlex.split(command)
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run([*PROGRAMS[program], *words], cwd=tmp_path, env=environment, **options)
        assert pattern(shown).fullmatch(done.stdout) and "Traceback" not in done.stdout, f"$ {command}\n{done.stdout}"
        status = done.returncode
    assert status == 0
