"""Tests on the installed real releases. Each runs in a fork, so it starts from an unpatched, unused stack."""

import gc
import logging
import os
import pickle
import platform
import sys
import tempfile
import traceback

import pytest

from compatfix.core import catalogue, versions
from compatfix.core.fix import CLASH

os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", TRANSFORMERS_VERBOSITY="error")
os.environ.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
STACK = versions.installed()


def pytest_collection_modifyitems(config, items):
    """`on(transformers=("4.46.0", None))` names the stacks that a test is about. Elsewhere it is left out."""

    def applies(item):
        marks = [pair for mark in item.iter_markers("on") for pair in mark.kwargs.items()]
        known = {**STACK, "python": platform.python_version()}
        return all(versions.Span(*span).covers(known.get(name) or versions.from_metadata(name)) for name, span in marks)

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)
    # A clash may be met on import, so there each test imports for itself.
    clashes = any(fix.kind == CLASH and fix.affected(STACK) for fix in catalogue.records().values())
    if not STACK["torch_xla"] and not (STACK["peft"] and clashes):
        import torch._dynamo  # noqa: F401  (imported once for all forks)
        import transformers.models.bert.modeling_bert
        import transformers.models.llama.modeling_llama
        import transformers.trainer  # noqa: F401

        import compatfix.comparing.tracing
        import compatfix.core.activation
        import compatfix.training.scaling.step
        import compatfix.training.watch.watching  # noqa: F401

        if STACK["trl"]:
            from trl import DPOTrainer, SFTTrainer  # noqa: F401

        gc.freeze()  # upstream collects after every shard that it loads


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    with tempfile.TemporaryDirectory() as folder:
        outcome = os.path.join(folder, "outcome")
        child = os.fork()
        if child == 0:
            try:
                tempfile.tempdir, failure = folder, None
                pyfuncitem.obj(**arguments)
            except BaseException:
                failure = traceback.format_exc()
            finally:
                with open(outcome, "wb") as file:
                    pickle.dump(failure, file)
                sys.stdout.flush()
                os._exit(0)
        assert os.waitpid(child, 0)[1] == 0, "the test's process died"
        with open(outcome, "rb") as file:
            if failure := pickle.load(file):
                pytest.fail(failure, pytrace=False)
    return True


@pytest.fixture
def said():
    """A function that gives compatfix's warnings which hold some text."""
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("compatfix").addHandler(handler)
    yield lambda text: [message for message in messages if text in message and "patching " not in message]
    logging.getLogger("compatfix").removeHandler(handler)
