"""doctor -r on each format, in the layout that its tool writes. All describe one stack."""

import io
import json
import sys

import pytest

STACK = {"transformers": "4.46.3", "torch": "2.5.0", "peft": "0.13.2"}
PINS = "transformers==4.46.3 torch==2.5.0 peft==0.13.2"
ENV = """Copy-and-paste the text below in your GitHub issue and FILL OUT the two last points.

- `transformers` version: 4.46.3
- Platform: Linux-6.1.0-x86_64-with-glibc2.36
- Accelerate config: \tnot found
- PyTorch version (GPU?): 2.5.0 (False)
- Using distributed or parallel set-up in script?: <fill in>
"""
PEFT_LINES = ("peft 0.13.2", "- PEFT: 0.13.2", "* `peft` version 0.13.2", "peft==0.13.2", "I also use PEFT v0.13.2.")


def notebook(*cells):
    made = [{"cell_type": "code", "metadata": {}, "outputs": [], "source": cell.splitlines(True)} for cell in cells]
    return json.dumps({"cells": made, "metadata": {}, "nbformat": 4, "nbformat_minor": 5}, indent=1)


FILES = {
    "pep621/pyproject.toml": """[build-system]
requires = ["setuptools", "torch==2.0.0"]

[project]
name = "mine"
dependencies = ["Transformers[torch]==4.46.3", "torch>=2"]

[project.optional-dependencies]
lora = ["peft==0.13.2"]

[dependency-groups]
cpu = ["torch==2.5.0", { include-group = "dev" }]
""",
    "poetry/pyproject.toml": """[tool.poetry.dependencies]
python = "^3.10"
transformers = { extras = ["torch"], version = "4.46.3" }
torch = "=2.5.0"

[tool.poetry.group.train.dependencies]
PEFT = "0.13.2"
""",
    "pylock.toml": """lock-version = "1.0"
packages = [
  { name = "peft", version = "0.13.2" }, { name = "torch", version = "2.5.0" },
  { name = "transformers", version = "4.46.3", wheels = [{ url = "https://example.org/t.whl" }] },
]
""",
    "Pipfile": '[packages]\ntransformers = "==4.46.3"\ntorch = {version = "==2.5.0"}\n[dev-packages]\npeft = "0.13.2"',
    "Pipfile.lock": json.dumps(
        {
            "_meta": {"pipfile-spec": 6, "sources": [{"name": "mine", "url": "https://example.org/simple"}]},
            "default": {name: {"hashes": [], "version": f"=={STACK[name]}"} for name in ("torch", "transformers")},
            "develop": {"peft": {"version": "==0.13.2"}},
        },
        indent=4,
    ),
    "environment.yml": """name: train
channels:
  - conda-forge
dependencies:
  - python=3.10
  - pytorch::pytorch=2.5.0=py3.10_cuda12.1_0
  - pytorch-cuda=12.1
  - transformers=4.40.0
  - pip:
      - --extra-index-url https://example.org/simple
      - transformers==4.46.3
      - peft==0.13.2  # for LoRA
""",
    "pixi.toml": '[dependencies]\npytorch="==2.5.0"\n[pypi-dependencies]\ntransformers="==4.46.3"\npeft="==0.13.2"',
    "pixi.lock": """version: 6
environments:
  default:
    packages:
      linux-64:
      - conda: https://example.org/linux-64/pytorch-2.5.0-cpu_mkl_py311_100.conda
packages:
- conda: https://example.org/linux-64/pytorch-2.5.0-cpu_mkl_py311_100.conda
  depends:
  - libtorch 2.5.0
- conda: https://example.org/noarch/sentence-transformers-3.3.1-pyhd8ed1ab_0.conda
- conda: https://example.org/noarch/transformers-4.46.3-pyhd8ed1ab_1.conda
- pypi: https://example.org/peft-0.13.2-py3-none-any.whl
  name: peft
  version: 0.13.2
""",
    "conda-list.txt": """# packages in environment at /opt/conda:
#
# Name                    Version                   Build  Channel
peft                      0.13.2                   pypi_0    pypi
pytorch                   2.5.0           py3.11_cuda12.1_0    pytorch
pytorch-cuda              12.1                 ha16c6d3_6    pytorch
sentence-transformers     3.3.1                    pypi_0    pypi
transformers              4.46.3             pyhd8ed1ab_1    conda-forge
""",
    "conda-export.txt": "# platform: osx-64\npeft=0.13.2=pypi_0\npytorch=2.5.0=py3.11_0\ntransformers=4.46.3=pypi_0\n",
    "list.json": json.dumps([{"name": name, "version": version} for name, version in STACK.items()]),
    "setup.cfg": """[metadata]
name = mine

[options]
install_requires =
    transformers==4.46.3  # 100% tested
    torch==2.5.0; python_version >= "3"

[options.extras_require]
lora = peft==0.13.2
""",
    "setup.py": """from setuptools import setup

raise SystemExit("never run")
BASE = ["transformers==4.46.3"]
BASE.append("torch==2.5.0")
setup(name="mine", description="trl", install_requires=BASE + ["numpy"], extras_require={"lora": ["peft==0.13.2"]})
""",
    "Dockerfile": """FROM python:3.11
ARG RELEASE=4.46.3
ENV TORCH 2.5.0
# RUN pip install trl==0.12.2
RUN apt-get install -y git && python -m pip install --no-cache-dir \\
    # pinned
    "transformers[torch]==${RELEASE}" torch==$TORCH --index-url https://example.org/peft \\
    peft==0.10.0 > /dev/null 2>&1
RUN ["pip", "install", "peft==0.13.2"]
RUN pip install transformers
""",
    "train.ipynb": notebook(f"%%capture\n!pip install -q -U {PINS} trl", "%pip uninstall -y trl\nprint('it\\'s done')"),
    "README.md": """---
library_name: peft
tags:
- trl
---
# mine

Made after Transformers 4.20.0 came out.

### Framework versions

- PEFT 0.13.2
- Transformers 4.46.3
- Pytorch 2.5.0
- Tokenizers 0.20.3""",
    "show.txt": "---\n".join(
        f"Name: {name}\nVersion: {version}\nRequires: accelerate\n" for name, version in STACK.items()
    ),
    "collect_env.txt": """PyTorch version: 2.5.0
Is debug build: False

Versions of relevant libraries:
[pip3] peft==0.13.2
[pip3] torch==2.5.0
[pip3] transformers==4.46.3
[conda] pytorch                   2.1.0           py3.11_0    pytorch
""",
    "freeze.txt": """# Editable install with no version control (peft==0.13.2)
-e /src/peft
torch==2.5.0
# Editable Git install with no remote (transformers==4.46.3)
-e /src/fork
""",
    "options.txt": "--extra-index https://${TOKEN}@example.org\na==${B}\n"
    "transformers==${RELEASE}\ntorch==2.5.0\npeft==0.13.2",
    **{f"env{number}.md": ENV + line for number, line in enumerate(PEFT_LINES)},
}
SAVED = {
    "plain": lambda text: text.encode(),
    "notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "empty rows": lambda text: f"\n\n{text}\n\n".encode(),
}


@pytest.fixture(autouse=True)
def variable(monkeypatch):
    monkeypatch.setenv("RELEASE", "4.46.3")


def known(report):
    return {name: version for name, version in report["packages"].items() if version}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", FILES)
def test_each_format_however_it_is_saved(audit, name, saved):
    report = audit(SAVED[saved](FILES[name]), name.rpartition("/")[2])
    assert known(report) == STACK and report == audit(PINS.replace(" ", "\n"), "plain.txt")


@pytest.mark.parametrize("name", FILES)
def test_each_format_is_told_without_its_name(command, monkeypatch, name):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(FILES[name].encode())))
    assert known(json.loads(command("doctor", "--json", "-r", "-")[1])) == STACK


@pytest.mark.parametrize(
    ("wanted", "admits_4_47", "admits_5"),
    [("^4.46.0", True, False), ("~4.46.0", False, False), ("4.46.*", False, False), (">=4.46, <5.1", True, True)],
)
def test_poetrys_ranges(audit, wanted, admits_4_47, admits_5):
    report = audit(f'[tool.poetry.dependencies]\ntransformers = "{wanted}"', "pyproject.toml")
    found = {fix["id"]: fix["affected"] is not False for fix in report["fixes"]}
    assert (found["encoder-decoder-count"], found["rope-settings"]) == (admits_4_47, admits_5)


def test_extras_that_contradict_each_other_are_alternatives(audit):
    extras = (
        '[project]\ndependencies = ["trl"]\n[project.optional-dependencies]\na = ["torch==2.5.0"]\nb = ["torch==2.6.0"]'
    )
    assert known(audit(extras, "pyproject.toml")) == {}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("Dockerfile", "FROM python\nCOPY pins.txt /app/r.txt\nRUN pip install -qr /app/r.txt"),
        ("setup.cfg", "[options]\ninstall_requires = file: pins.txt"),
        ("environment.yml", "dependencies:\n- pip:\n  - -r pins.txt"),
        ("short.txt", "--requirem pins.txt"),
        (
            "pyproject.toml",
            '[project]\ndynamic = ["dependencies"]\n[tool.setuptools.dynamic]\ndependencies = {file = ["pins.txt"]}',
        ),
    ],
)
def test_a_file_that_another_names_is_followed(audit, tmp_path, name, content):
    (tmp_path / "pins.txt").write_text(PINS.replace(" ", "\n"))
    assert known(audit(content, name)) == STACK


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("r.txt", "transformers==5.0.0\npeft==${NOT_SET}"),
        ("Dockerfile", "RUN pip install transformers==5.0.0 -r missing.txt"),
        ("env.txt", "- `transformers` version: 5.0.0\n-e git+https://example.org/fork@abc#egg=peft"),
        ("pyproject.toml", '[project]\ndependencies = ["transformers==5.0.0", "peft @ git+https://example.org/a"]'),
    ],
)
def test_a_package_whose_version_is_hidden_is_not_dropped(audit, name, content):
    assert {fix["id"]: fix["affected"] for fix in audit(content, name)["fixes"]}["peft-hybrid-cache"] is None


@pytest.mark.parametrize("line", ["transformers==4.28.1", "transformers<4.30", "accelerate==0.18.0"])
def test_a_release_older_than_any_supported_fails(command, tmp_path, line):
    (tmp_path / "r.txt").write_text(line)
    status, out, _ = command("doctor", "-r", tmp_path / "r.txt")
    assert status == 1 and "earlier releases are not known" in " ".join(out.split())


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("Cargo.lock", "version = 3", "Rust's lock file"),
        ("train.py", "import transformers", "a Python script"),
        ("ci.yml", "on: push", "YAML, but not"),
        ("config.json", '{"transformers_version": "4.46.0"}', "a file of a run"),
        ("data.csv", "a,b", "a CSV table"),
    ],
)
def test_a_file_of_another_kind_is_named(command, tmp_path, name, content, kind):
    (tmp_path / name).write_text(content)
    status, out, errors = command("doctor", "-r", tmp_path / name)
    assert (status, out) == (2, "") and f"this is {kind}" in errors


@pytest.mark.parametrize(
    "call",
    [
        'os.system("pip install peft==0.13.2")',
        'subprocess.check_call([sys.executable, "-m", "pip", "install", "peft[test]==0.13.2"])',
        'subprocess.run(["pip", "install", "peft==0.13.2"], check=True)',
    ],
)
def test_pip_called_from_python(audit, call):
    assert audit(notebook("!pip install transformers", call), "a.ipynb")["packages"]["peft"] == "0.13.2"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.sh", "if [ $OLD ]; then\n  {}\nelse\n  {}\nfi\n{}"),
        ("Dockerfile", "FROM x\nRUN if [ $OLD ]; then {}; else {}; fi\nRUN {}"),
    ],
)
def test_either_branch_may_have_run(audit, name, text):
    commands = (
        "pip install transformers==4.47.0 trl==0.12.0",
        "pip install transformers==5.27.1",
        "pip install trl==1.20.0",
    )
    packages = audit(text.format(*commands), name)["packages"]
    assert (packages["transformers"], packages["trl"]) == (None, "1.20.0")


@pytest.mark.parametrize("name", ["setup.sh", "pasted"])
@pytest.mark.parametrize(
    "line",
    [
        "uv add transformers==4.46.0 'peft==0.13.2'",
        "uv --project app add --group trl 'transformers[torch]==4.46.0' peft==0.13.2",
        "uv add transformers==4.46.0 peft==0.13.2 trl==0.12.2 && uv remove trl",
        "uv run --with transformers==4.46.0 --with=peft==0.13.2 train.py trl",
        "uv run --with 'transformers[torch,testing]==4.46.0,peft>=0.13,==0.13.2' python train.py",
        "uvx --with transformers==4.46.0 -w peft==0.13.2 some-tool",
        "uv run --with transformers==4.46.0 pip install peft==0.13.2",
        "uv pip install transformers==4.46.0 peft==0.13.2",
        "poetry add transformers@4.46.0 peft==0.13.2 requests@^2.0 accelerate@latest",
        "poetry run pip install transformers==4.46.0 peft==0.13.2",
        "pdm add -G train transformers==4.46.0 peft==0.13.2",
        "pixi add transformers=4.46.0 && pixi add --pypi peft==0.13.2",
        "pipenv install transformers==4.46.0 peft==0.13.2",
        "conda create -n train pip transformers=4.46.0 peft=0.13.2",
    ],
)
def test_the_commands_of_other_installers(audit, name, line):
    assert known(audit(line, name)) == {"transformers": "4.46.0", "peft": "0.13.2"}
