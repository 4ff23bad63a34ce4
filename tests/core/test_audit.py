"""doctor -r."""

import io
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from compatfix.core.releases import RELEASES
from compatfix.source.files import MAX_BYTES

PIN = "transformers==4.46.0\n"
reusing_files = settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
FORMS = {
    "freeze": ("requirements.txt", "numpy==2.1.0\n-e ./mine\nlocal @ file:///wheels/local.whl\n" + PIN),
    "powershell": ("requirements.txt", PIN.replace("\n", "\r\n").encode("utf-16")),
    "bom": ("requirements.txt", PIN.encode("utf-8-sig")),
    "latin-1 comment": ("requirements.txt", ("# café\n" + PIN).encode("latin-1")),
    "spelling": ("requirements.txt", 'Transformers [torch, ja] == 4.46.0 ; python_version >= "3"  # pinned'),
    "hashes": (
        "requirements.txt",
        "-i https://example.org\ntransformers==4.46.0 \\\n  --hash=sha256:ab \\\n  --hash=sha256:cd\n",
    ),
    "range and pin": ("requirements.txt", "transformers>=4.40\n" + PIN + 'transformers==4.0; python_version < "3"'),
    "as captured": (
        "r.txt",
        "WARNING: old pip\npython-debian==0.1.43ubuntu1\n\ufefftransformers==4.46.0 -f https://x.org",
    ),
    "env and a pin": ("r.md", "- Accelerate version: \nTransformers version: latest too\n\n" + PIN),
    "comments like other formats": ("r.txt", "# Framework versions\nmamba-ssm>=2  # pip install it last\n" + PIN),
    "from a chat": ("r.txt", f"```text\n\x1b[1m{PIN}\x1b[0m```"),
    "wheel": ("requirements.txt", "https://example.org/transformers-4.46.0-py3-none-any.whl"),
    "uv": (
        "uv.lock",
        'version = 1\n\n[[package]]\nname = "mine"\nsource = { editable = "." }\ndependencies = [\n'
        '    { name = "transformers" },\n]\n\n[[package]]\nname = "transformers"\nversion = "4.46.0"\n',
    ),
    "poetry": (
        "poetry.lock",
        '[[package]]\nname = "transformers"\nversion = "4.46.0"\n\n[package.source]\ntype = "legacy"\n\n'
        '[package.extras]\ntorch = ["torch"]\n\n[metadata]\nlock-version = "2.0"\n',
    ),
    "pylock": (
        "pylock.toml",
        "lock-version = '1.0'\n[[packages]]\nname = 'transformers'\nversion = '4.46.0'\n"
        "[[packages.wheels]]\nname = 'transformers-4.46.0-py3-none-any.whl'\n",
    ),
    "env": (
        "report.md",
        "### System Info\n\n- `transformers` version: 4.46.0\n- Python version: 3.9.16\n\nIt crashes!",
    ),
    "pip list": ("list.txt", "Package      Version\n------------ -------\ntransformers 4.46.0\n"),
}


def affected(report):
    return {fix["id"]: fix["affected"] for fix in report["fixes"]}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_result(audit, form):
    name, content = FORMS[form]
    assert audit(content, name) == audit(PIN, "plain.txt")
    assert audit(content, name)["packages"]["transformers"] == "4.46.0"


@pytest.mark.parametrize("form", FORMS)
def test_standard_input(command, monkeypatch, form):
    content = FORMS[form][1]
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO(content if isinstance(content, bytes) else content.encode()))
    )
    assert command("doctor", "-r", "-")[1].startswith("transformers 4.46.0")


@reusing_files
@given(
    version=st.sampled_from(RELEASES["transformers"]),
    suffix=st.sampled_from(["", "+cu121", ".dev0"]),
    name=st.sampled_from(["transformers", "Transformers", "TRANSFORMERS"]),
    layout=st.sampled_from(
        [
            "{}=={}",
            "  {}[a] \\\n == {} # note",
            "{}=={} --hash=sha256:00",
            '[[package]]\nname = "{}"\nversion = "{}"',
            "> - `{}` version: {}",
        ]
    ),
    newline=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
def test_the_version_is_read_however_it_is_saved(audit, version, suffix, name, layout, newline, encoding):
    text = f"# é\n\n{layout.format(name, version + suffix)}\n".replace("\n", newline)
    assert audit(text.encode(encoding))["packages"]["transformers"] == version + suffix


@reusing_files
@given(
    st.lists(
        st.sampled_from([*'\n\\#;@=[] \x1b\x9b"', "-r", "-e", "torch", "4.4", "://", "[[package]]", "name"])
        | st.text(max_size=3)
    )
)
def test_any_text_gives_a_result_or_a_clean_error(command, tmp_path, pieces):
    (tmp_path / "any.txt").write_bytes("".join(pieces).encode(errors="replace"))
    status, out, errors = command("doctor", "-r", tmp_path / "any.txt")
    assert status in (0, 1) or (status == 2 and "any.txt" in errors)
    assert (out + errors).replace("\n", "").isprintable()


def test_accelerate_env(audit):
    report = (
        "- `Accelerate` version: 0.29.1\n- PyTorch version (GPU?): 2.3.0+cu121 (True)\n- PyTorch XPU available: False"
    )
    assert list(audit(report)["packages"].values())[:3] == [None, "0.29.1", "2.3.0+cu121"]


@pytest.mark.parametrize(
    "line",
    [
        "transformers",
        "transformers>=4.40,<5",
        "transformers==4.46.*",
        "transformers @ git+https://example.org/transformers.git@main",
        "git+https://example.org/hf/transformers.git@v4.46.0",
        "-e git+https://example.org/fork.git#egg=transformers",
        'transformers==4.46.0; sys_platform == "nowhere"',
        "trl==0.12.2",
        '[[package]]\nname = "transformers"\nversion = "4.45.0"\nsource = { git = "https://example.org" }',
    ],
)
def test_without_a_pin_there_is_no_clean_bill(audit, command, tmp_path, line):
    report = audit(line)
    assert report["packages"]["transformers"] is None and affected(report)["loss-function-compile"] is None
    status, out, _ = command("doctor", "--strict", "-r", tmp_path / "requirements.txt")
    assert status == 1 and "may be present" in out


def test_a_branchs_name_is_not_the_package(audit):
    assert audit(PIN + "git+https://example.org/peft.git@fix/transformers")["packages"]["transformers"] == "4.46.0"


def test_a_range_rules_out_what_lies_outside_it(audit):
    found = affected(audit("transformers>=5\ntorch>2.5.0,<2.6"))
    assert (found["loss-function-compile"], found["labels-device"]) == (False, None)


def test_includes_and_constraints(audit, tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "more" / "base.txt").write_text("-r ../shared.txt\n--constraint=limits.txt")
    (tmp_path / "more" / "limits.txt").write_text("accelerate==1.0.1\npeft==0.17.1")
    (tmp_path / "shared.txt").write_text(PIN)
    packages = audit("-r more/base.txt\n-rshared.txt")["packages"]
    assert (packages["transformers"], packages["accelerate"], packages["peft"]) == ("4.46.0", "1.0.1", None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n-r bad.txt", "bad.txt:2: the includes form a cycle"),
        ("-r missing.txt", "bad.txt:1: cannot read"),
        ("# one\ntransformers=4.46.0", "bad.txt:2: not a valid requirement for transformers"),
        (PIN + "transformers==4.47.0", "bad.txt:2: transformers==4.47.0 contradicts"),
        ('[[package]]\nname = "torch"\nversion = "two"', "bad.txt:3: 'two' is not a version"),
        ("a\0b", "bad.txt:1: a NUL byte"),
        ("-r https://user:secret@example.org/r.txt", "bad.txt:1: an include must name a local file"),
        ("x y https://user:secret@example.org", "bad.txt:1: not a valid requirement"),
        ("- Accelerate version: \x1b[31mhttps://u:secret@example.org", "bad.txt:1"),
        ("transformers==" + "9" * 10_000, "bad.txt:1: "),  # the words depend on packaging's release
        ("transformers>=" + "9" * 10_000, "bad.txt:1: "),
        ("- `transformers` version: 4." + "9" * 10_000, "is not a version"),
        ("".join(f"transformers!=4.{n}\n" for n in range(100_000)), "more than the limit of 500 conditions"),
        ("\n" * 300_000, "more than the limit of 250,000 lines"),
        ("RUN pip install trl!=1\n" * 10_000, "200,000 in all"),
        ("--frobnicate\n" + PIN, "bad.txt:1: --frobnicate is not an option"),
        ("", "bad.txt: names none of transformers"),
        ("numpy==2.1.0", "bad.txt: names none of transformers"),
        ('[[package]]\nname = "torch"\nversion = "1.0.0"\nsource = "registry+https://example.org"', "Rust's lock file"),
        ('{"name": "a", "dependencies": {}}', "this is JSON, but not"),
        ("<!doctype html>", "this is a text with neither"),
        ("dependencies: " + "[" * 200 + "]" * 200, "nested more than"),
        ("FROM python\nRUN pip install -r /app/gone.txt", "left to gone.txt, which is not beside this file"),
        ("from setuptools import setup\nsetup(install_requires=read())", "code that setup.py would have to run"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_input_exits_2_with_file_and_line(command, tmp_path, content, message):
    (tmp_path / "bad.txt").write_text(content)
    status, out, errors = command("doctor", "-r", tmp_path / "bad.txt")
    assert (status, out) == (2, "")
    assert message in errors and "secret" not in errors and "\x1b" not in errors


def test_credentials_are_never_printed(command, tmp_path):
    (tmp_path / "r.txt").write_text("transformers @ git+https://user:secret@example.org/transformers?token=secret")
    for format in ([], ["--json"]):
        assert "secret" not in str(command("doctor", *format, "-r", tmp_path / "r.txt"))
    assert "secret" not in str(command("doctor", "-r", "https://user:se/cret@secret@example.org/r.txt?key=secret"))


def test_a_huge_file_is_refused(command, tmp_path):
    with open(tmp_path / "huge.txt", "wb") as file:
        file.truncate(MAX_BYTES + 1)
    status, _, errors = command("doctor", "-r", tmp_path / "huge.txt")
    assert status == 2 and "16 MiB" in errors
