"""Reading compatfix.json. Each file in records/ was written by a release, and every later one must read it."""

import json
from pathlib import Path

import pytest

from compatfix import CompatfixError
from compatfix.comparing import reading

RECORDS = Path(__file__).with_name("records")


def test_schema_1_is_read_whole():
    record = reading.read(RECORDS / "schema-1.json")
    assert record == json.loads((RECORDS / "schema-1.json").read_bytes())
    assert [(part["first_step"], part["last_step"]) for part in record["parts"]] == [(0, 4), (4, 6)]
    assert "gradient-accumulation" in record["mended"] and "not change" in record["warnings"][0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_it_is_read_however_an_editor_saved_it(encoding, tmp_path):
    (tmp_path / "record").write_text((RECORDS / "schema-1.json").read_text(), encoding=encoding)
    assert reading.read(tmp_path / "record") == reading.read(RECORDS / "schema-1.json")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not JSON"),
        ("[" * 100_000, "not JSON"),
        ("[]", "no schema"),
        ('{"schema": 2}', "newer compatfix"),
        ('{"schema": 1, "mended": []}', "no parts"),
        ('{"schema": 1, "mended": "all", "parts": [{}]}', "wrong type"),
        ('{"schema": 1, "parts": [3]}', "wrong type"),
        (" " * 5_000_000, "larger than"),
    ],
    ids=range(8),
)
def test_a_damaged_record_is_refused_with_the_cause(text, cause, tmp_path):
    (tmp_path / "record").write_text(text)
    with pytest.raises(CompatfixError, match=cause):
        reading.read(tmp_path / "record")


@pytest.mark.parametrize("file", sorted(RECORDS.glob("1.*.json")), ids=lambda file: file.name)
def test_the_record_of_each_release_opens_whole(file):
    assert reading.read(file) == json.loads(file.read_bytes())
