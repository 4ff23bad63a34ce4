"""The machinery of apply(), on records and modules of the tests' own. tests/stack runs it on the real libraries."""

import importlib
import itertools
import logging
import subprocess
import sys
import threading

import pytest

import compatfix
from compatfix.core import catalogue, order, versions
from compatfix.core.fix import Fix, Hook
from compatfix.core.versions import Span

NUMBERS = itertools.count()


def adding(number):
    return lambda patcher, module: patcher.wrap(module, "value", lambda stock: stock() * 10 + number)


def failing(patcher, module):
    adding(9)(patcher, module)
    patcher.wrap(module, "value", lambda stock: 0, takes=("missing",))


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Writes a module and makes these patches the whole catalogue. Gives a function that imports the module."""

    def make(version="2.0", recorded="2.0", prelude="", requires=None, **patches):
        name = f"library{next(NUMBERS)}"
        (tmp_path / f"{name}.py").write_text(f"__version__ = {version!r}\n{prelude}\ndef value():\n    return 1\n")
        monkeypatch.syspath_prepend(tmp_path)
        fixes = {
            fix_id: Fix(
                *(fix_id, "crash", "", "", "", ""),
                affects=({name: Span("2.0", "3.0")},),
                hooks=(Hook(name, patch),),
                requires=(requires or {}).get(fix_id, ()),
                changes_numbers=fix_id == "numbers",
            )
            for fix_id, patch in patches.items()
        }
        monkeypatch.setattr(catalogue, "INDEX", fixes)
        monkeypatch.setattr(catalogue, "load", fixes.get)
        monkeypatch.setattr(versions, "installed", lambda: {name: recorded})
        return lambda: importlib.import_module(name)

    return make


def states():
    return [fix.state for fix in compatfix.status()]


@pytest.mark.parametrize("imported_first", [False, True])
def test_apply_twice_and_revert(library, imported_first):
    load = library(one=adding(2))
    if imported_first:
        load()
    assert compatfix.apply()["one"].state == ("applied" if imported_first else "pending")
    compatfix.apply()
    held = load().value
    assert (held(), states()) == (12, ["applied"])
    compatfix.revert()
    assert (held(), load().value(), hasattr(load().value, "__wrapped__")) == (1, 1, False)


def test_a_hook_that_fires_after_revert_does_nothing(library):
    load = library(one=adding(2))
    compatfix.apply()
    compatfix.revert()
    assert load().value() == 1


@pytest.mark.parametrize(
    ("version", "recorded", "value"), [("3.0", "2.0", 1), ("2.5", "3.0", 12), ("3.0rc1", "2.0", 1)]
)
def test_the_loaded_version_decides(library, version, recorded, value):
    load = library(version, recorded, one=adding(2))
    compatfix.apply()
    assert load().value() == value


def test_calls_add_up_in_the_written_order(library, monkeypatch):
    monkeypatch.setitem(order.ORDER, "value", ("two", "one"))
    module = library(one=adding(2), two=adding(3))()
    compatfix.apply(only="two")
    assert (module.value(), states()) == (13, ["excluded", "applied"])
    compatfix.apply(only=["one"])
    assert module.value() == 123
    compatfix.apply(exclude=["two"])
    assert module.value() == 12


def test_requirements_come_and_go_together(library):
    module = library(requires={"two": ("one",)}, one=adding(2), two=adding(3))()
    compatfix.apply(only=["two"])
    assert module.value() == 132
    compatfix.apply(exclude=["one"])
    assert (module.value(), states()) == (1, ["excluded", "excluded"])


@pytest.mark.parametrize(
    ("name", "text", "value"), [("EXCLUDE", " one, ", 13), ("DISABLE", "1", 1), ("DISABLE", "0", 132)]
)
def test_environment(library, monkeypatch, name, text, value):
    module = library(one=adding(2), two=adding(3))()
    monkeypatch.setenv(f"COMPATFIX_{name}", text)
    compatfix.apply()
    assert module.value() == value


def test_a_failing_patch_is_rolled_back_whole_and_the_import_survives(library, caplog):
    load = library(requires={"needy": ("bad",)}, bad=failing, needy=adding(2), good=adding(3))
    compatfix.apply()
    assert (load().value(), states()) == (13, ["failed", "applied", "failed"])
    assert "bad is not applied: rolled back" in caplog.text and "no parameter missing" in caplog.text


@pytest.mark.parametrize("imported_first", [False, True])
def test_strict_raises(library, imported_first):
    load = library(bad=failing)
    if imported_first:
        load()
    with pytest.raises(compatfix.PatchError, match="bad could not be installed"):
        compatfix.apply(strict=True)
        load()


def test_another_librarys_wrapper_is_kept_and_a_replacement_is_noticed(library):
    module = library(one=adding(2))()
    compatfix.apply()
    ours = module.value
    module.value = lambda: 0
    assert states() == ["displaced"]
    module.value = lambda: ours() + 100
    assert (module.value(), states()) == (112, ["applied"])
    compatfix.revert()
    assert module.value() == 101


def test_threads_wait_for_a_module_that_is_being_imported(library, monkeypatch):
    monkeypatch.setattr(sys, "started", threading.Event(), raising=False)
    load = library(prelude="import sys, time; sys.started.set(); time.sleep(0.3)", one=adding(2))
    threads = [threading.Thread(target=load)]
    threads[0].start()
    sys.started.wait()
    threads += [threading.Thread(target=compatfix.apply) for _ in range(4)]
    [thread.start() for thread in threads[1:]]
    [thread.join() for thread in threads]
    assert (load().value(), states()) == (12, ["applied"])


@pytest.mark.parametrize(
    ("fix_id", "rank", "levels"), [("numbers", "0", ["WARNING"]), ("quiet", "0", ["INFO"]), ("numbers", "1", [])]
)
def test_one_line_on_the_main_rank(library, caplog, monkeypatch, fix_id, rank, levels):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("RANK", rank)
    library(**{fix_id: adding(2)})
    compatfix.apply()
    compatfix.apply()
    assert [record.levelname for record in caplog.records] == levels


def test_an_unknown_id_names_the_closest():
    with pytest.raises(ValueError, match="did you mean 'labels-device'"):
        compatfix.apply(exclude=["label_device"])


def test_nothing_heavy_is_imported():
    script = (
        "import sys, compatfix; from compatfix import cli; compatfix.apply(); cli.main(['doctor']);"
        "assert not {'torch', 'transformers', 'accelerate', 'numpy'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], stdout=subprocess.DEVNULL).returncode == 0
