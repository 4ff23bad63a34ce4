import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from compatfix.core.releases import RELEASES
from compatfix.core.versions import Span, caveats, from_metadata, release


@pytest.mark.parametrize(
    ("version", "covered"),
    [
        ("4.45.2", False),
        ("4.46", True),
        ("4.46.0.dev0", True),
        ("4.46.0a0+git1234", True),
        ("4.48.2+cu121", True),
        ("4.48.2.post1", True),
        ("4.48.3.dev0", None),
        ("4.48.3", False),
        ("4.48.3+cpu", False),
        ("4.100.0", False),
        ("unknown", None),
        (None, False),
    ],
)
def test_covers(version, covered):
    assert Span("4.46.0", "4.48.3").covers(version) is covered


@given(st.lists(st.sampled_from(RELEASES["transformers"]), min_size=3, max_size=3))
def test_a_span_is_a_slice_of_the_releases(chosen):
    first, fixed, version = (RELEASES["transformers"].index(one) for one in chosen)
    assert Span(*chosen[:2]).covers(chosen[2]) == (first <= version < fixed)


def test_releases_are_in_order():
    assert all(listed == sorted(set(listed), key=release) for listed in RELEASES.values())


def test_descriptions_name_the_last_bad_release():
    assert Span("4.46.0", "4.48.3").describe("transformers") == "transformers 4.46.0-4.48.2"
    assert Span("4.46.2", "4.46.3").describe("transformers") == "transformers 4.46.2"
    assert Span(fixed="2.6.0").describe("torch") == "torch below 2.6.0"


def test_an_untested_release_is_labelled():
    assert caveats({"transformers": "5.27.1"}) == []
    assert "newer than any release tested" in caveats({"transformers": "9.0.0"})[0]
    assert "older than" in caveats({"transformers": "4.20.0"})[0]


WHEEL = "Metadata-Version: 2.1\nName: {}\nVersion: {}\n\nVersion: 9 is in the description\n"


@pytest.mark.parametrize(
    ("files", "wanted"),
    [
        ({"a/torch_xla-2.3.0+cpu.dist-info/METADATA": ("torch_xla", "2.3.0+cpu")}, "2.3.0+cpu"),
        ({"a/Torch_XLA-2.3.0.dist-info/METADATA": ("Torch-XLA", "2.3.0")}, "2.3.0"),
        (
            {
                "a/torch_xla.egg-info/PKG-INFO": ("torch_xla", "1"),
                "b/torch_xla-2.dist-info/METADATA": ("torch_xla", "2"),
            },
            "1",
        ),
        ({"a/torch_xla_extra-1.dist-info/METADATA": ("torch_xla_extra", "1")}, None),
        ({"a/torch-1.dist-info/METADATA": ("torch", "1"), "b/torch_xla-2.dist-info/METADATA": ("torch_xla", "2")}, "2"),
    ],
)
def test_the_recorded_version_is_found_however_it_was_installed(files, wanted, tmp_path, monkeypatch):
    for name, fields in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(WHEEL.format(*fields))
    for folder in ("b", "a"):
        monkeypatch.syspath_prepend(tmp_path / folder)
    assert from_metadata("torch_xla") == wanted


def test_a_version_in_a_zip_on_the_path_is_found(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "bundle.zip", "w") as bundle:
        bundle.writestr("trl-1.0.dist-info/METADATA", WHEEL.format("trl", "1.0"))
    monkeypatch.syspath_prepend(tmp_path / "bundle.zip")
    assert from_metadata("trl") == "1.0"
