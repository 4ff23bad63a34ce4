"""The start of a Python process under `compatfix run`, or under a process that has called `apply()`."""

from __future__ import annotations

import sys

import wrapt

from compatfix.core import activation, settings
from compatfix.core.state import process


def inherit() -> None:
    """`run` and `_compatfix_inherit` call this. It must not fail: any Python of this environment may come here."""
    try:
        activation.apply(settings.inherited(), is_implicit=True)
    except Exception as error:
        sys.stderr.write(f"compatfix: the fixes are not applied in {sys.executable}: {error}\n")


def announce_later() -> None:
    """Launchers and workers come here too, so only a main process that makes a model speaks."""

    def announce(module: object) -> None:
        workers = sys.modules.get("multiprocessing")
        if process.wanted and (workers is None or workers.current_process().name == "MainProcess"):
            activation.announce(activation.status())

    wrapt.register_post_import_hook(announce, "transformers.modeling_utils")
