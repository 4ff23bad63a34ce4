"""For each fix of this stack: it tells that it has acted, an error turns it off, and it spares a healthy twin."""

import importlib
import inspect
import json
import os
import pickle
import sys
import tempfile
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import torch

import compatfix
from compatfix.core import catalogue, functions, gate, messages, patching
from compatfix.core.fix import CLASH
from compatfix.core.state import process

from . import healthy
from .conftest import STACK

pytestmark = pytest.mark.on(transformers=("4.38.0",))
FIXES = [fix.id for fix in catalogue.records().values() if fix.affected(STACK) and fix.mends(STACK)]
CLASHES = [fix_id for fix_id in FIXES if catalogue.load(fix_id).kind == CLASH and not catalogue.load(fix_id).requires]
PACKAGE = Path(compatfix.__file__).parent
CARRIERS = {"loading", "saving", "checkpoints", "run", "train-loader", "loop", "waking"}  # they only call the stages


def forked(action):
    with tempfile.TemporaryDirectory() as folder:
        if (child := os.fork()) == 0:
            try:
                os.mkdir(work := os.path.join(folder, "work"))
                os.chdir(work)
                outcome = action()
            except BaseException:
                outcome = RuntimeError(traceback.format_exc())
            Path(folder, "outcome").write_bytes(pickle.dumps(outcome))
            os._exit(0)
        os.waitpid(child, 0)
        if isinstance(outcome := pickle.loads(Path(folder, "outcome").read_bytes()), Exception):
            pytest.fail("".join(outcome.args[0]), pytrace=False)
        return outcome


def part_of(frame):
    """The folder of compatfix that a frame's code is in, or None."""
    path = frame.f_code.co_filename if frame else ""
    return Path(path).relative_to(PACKAGE).parts[0] if path.startswith(f"{PACKAGE}/") else None


def fail_once(mark):
    """Raise in the next call that compatfix makes into a fix's code, or from it. Ranks inherit this."""

    def trace(frame, event, _):
        parts = {part_of(frame), part_of(frame.f_back)}
        is_guard = frame.f_code.co_filename.endswith(("guard.py", "patching.py")) or frame.f_code.co_name == "<module>"
        if not parts & {None, "probes", "__init__.py", "report.py"} and parts - {"core"} and not is_guard:
            mark.touch()
            raise ZeroDivisionError("injected")  # which also ends the tracing

    sys.settrace(trace)


def applied_probe(fix_id, alone):
    compatfix.apply(only=[*CLASHES, fix_id] if alone else None)
    return importlib.import_module(catalogue.PROBES[fix_id]).probe


@pytest.mark.parametrize("fix_id", FIXES)
def test_an_error_turns_it_off(fix_id, tmp_path):
    probe = applied_probe(fix_id, alone=True)
    fail_once(tmp_path / "injected")
    then, afterwards = probe(), probe()
    sys.settrace(None)
    assert (tmp_path / "injected").exists() and then.broken and afterwards.broken, (then, afterwards)


@pytest.mark.parametrize("fix_id", FIXES)
def test_it_tells_that_it_has_acted(fix_id, tmp_path):
    def noting(acting, proof=""):
        helped(acting, proof)
        if acting == fix_id:
            (tmp_path / "on a rank").touch()

    helped, probe = messages.helped, applied_probe(fix_id, alone=False)
    assert not compatfix.status()[fix_id].acted or fix_id in CLASHES
    if "ranks" in vars(sys.modules[probe.__module__]):
        messages.helped = functions.compile_time(noting)
    assert not probe().broken
    assert compatfix.status()[fix_id].acted or (tmp_path / "on a rank").exists()


def files():
    """The content of what a program has saved, without the times that it took."""
    found = {}
    for path in filter(Path.is_file, Path().rglob("*")):
        found[str(path)] = json.loads(path.read_bytes()) if path.suffix == ".json" else path.read_bytes()
        if path.name == "adapter_config.json":  # it loses the unset keys that an older PEFT would refuse
            found[str(path)] = sys.modules["peft"].PeftConfig.from_pretrained(str(path.parent)).to_dict()
    return found


def is_kept(unpatched, patched):
    """Saved files may gain the keys and the files that older readers need."""
    if isinstance(unpatched, dict) and isinstance(patched, dict):
        timeless = (key for key in unpatched if not key.endswith(("runtime", "per_second", "training_args.bin")))
        timeless = (key for key in timeless if key != "tokenizer_class")  # it gets a name that all releases know
        return all(key in patched and is_kept(unpatched[key], patched[key]) for key in timeless)
    if isinstance(unpatched, list) and isinstance(patched, list):
        return len(unpatched) == len(patched) and all(map(is_kept, unpatched, patched))
    return unpatched == patched


def run_healthy(program, applied, reached):
    """Its result and files. Each fix whose own code it reaches, on any rank, leaves a file in that folder."""
    guarded, of = patching._guarded, gate.Stages.of

    def note(name, fix_ids):
        for fix_id in () if name in CARRIERS else fix_ids:
            (reached / fix_id).touch()

    def noting(stage, *args, **kwargs):
        note(stage.rank[1], stage.fix_ids)
        return guarded(stage, *args, **kwargs)

    def listing(stages, kind):
        for patcher, _ in of(stages, kind):
            note(patcher.name, patcher.fix_ids)
        return of(stages, kind)

    patching._guarded, gate.Stages.of = noting, listing
    compatfix.apply(only=applied, strict=True)
    torch.manual_seed(0)
    return program(), files(), compatfix.status().changes


def test_each_has_a_healthy_twin_whose_result_and_files_stay(tmp_path):
    for program in (program for name, programs in healthy.PROGRAMS.items() if STACK[name] for program in programs):
        result, saved, _ = forked(partial(run_healthy, program, CLASHES, tmp_path))
        patched_result, patched_saved, changes = forked(partial(run_healthy, program, None, tmp_path))
        changed = [name for name in saved if not is_kept({name: saved[name]}, patched_saved)]
        assert patched_result == result and not changes and not changed, (program.__name__, changes, changed)
    unreached = set(FIXES) - set(os.listdir(tmp_path))
    assert not unreached, f"no program in healthy.py reaches {sorted(unreached)}"


def test_every_wrapper_takes_each_parameter_of_its_function_by_keyword():
    import transformers.trainer  # noqa: F401

    for fix_id in FIXES:
        for hook in catalogue.load(fix_id).hooks:
            with suppress(ImportError):
                importlib.import_module(hook.module)
    compatfix.apply()
    wrong = []
    for patcher in process.installed.values():
        for stage, proxy in patcher._staged.items():
            parameters = list(functions.signature(proxy().__wrapped__).parameters.values())
            is_method = bool(parameters) and parameters[0].name in ("self", "cls")
            keywords = {each.name: None for each in parameters[is_method:] if each.kind is each.POSITIONAL_OR_KEYWORD}
            try:
                is_lazy = getattr(stage.wrapper, "func", None) is gate._call
                wrapper = gate.resolved(stage.wrapper.args[0]) if is_lazy else stage.wrapper
                inspect.signature(wrapper).bind(*[None] * (1 + is_method), **keywords)
            except TypeError as error:
                wrong.append(f"{patcher.name}, {proxy().__qualname__}: {error}")
    assert not wrong, "\n".join(wrong)
