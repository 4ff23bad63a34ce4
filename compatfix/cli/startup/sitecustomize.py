"""`compatfix run` puts this folder first on PYTHONPATH, so Python imports this file as it starts.

It must not fail: every Python process under the command runs it, also those of other environments.
"""

import importlib
import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != here]
    try:
        _run_the_hidden_sitecustomize()
    finally:
        try:
            from compatfix.core import startup

            try:
                startup.inherit()
                startup.announce_later()
            finally:
                _guard_a_recording()
            _check_in_place_of_training()
        except Exception as error:
            sys.stderr.write("compatfix: the fixes are not applied in " + sys.executable + ": " + str(error) + "\n")


def _guard_a_recording() -> None:
    from compatfix.core.declarations import SCRATCH

    if os.environ.get(SCRATCH):
        from compatfix.comparing import capturing

        capturing.guard()


def _check_in_place_of_training() -> None:
    import wrapt

    from compatfix.core import declarations, order
    from compatfix.core.patching import Patcher

    def train(*args: object, **kwargs: object) -> object:
        from compatfix.training.check import instead

        return instead.train(*args, **kwargs)  # type: ignore[arg-type]

    if declarations.read(declarations.CHECK):
        wrapt.register_post_import_hook(
            lambda module: Patcher(order.RECORDING).wrap(module.Trainer, "train", train), "transformers.trainer"
        )


def _run_the_hidden_sitecustomize() -> None:
    ours = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


_start()
