import json

import pytest

import compatfix
from compatfix import cli


@pytest.fixture(autouse=True)
def clean(monkeypatch):
    for name in ("COMPATFIX_EXCLUDE", "COMPATFIX_DISABLE", "RANK"):
        monkeypatch.delenv(name, raising=False)
    yield
    compatfix.revert()


@pytest.fixture
def command(capsys):
    """Runs the command line, and gives its status, output and errors."""

    def run(*words):
        status = cli.main([str(word) for word in words])
        return (status, *capsys.readouterr())

    return run


@pytest.fixture
def audit(command, tmp_path):
    """Audits a file with this content, and gives the JSON."""

    def run(content, name="requirements.txt"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        status, out, errors = command("doctor", "--json", "-r", tmp_path / name)
        assert status in (0, 1), errors
        return json.loads(out)

    return run
