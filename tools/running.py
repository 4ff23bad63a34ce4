"""Runs one step of a tool on a real release, in an environment of its own."""

from __future__ import annotations

import json
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tools.stacks import TORCH

_ROOT = Path(__file__).parents[1]


def on(release: str, module: str, step: Callable[..., Any], *words: object) -> Any:
    """What the step returns there. Its module must end with `serve`."""
    needs = (f"--with={need}" for need in (TORCH, f"transformers=={release}", "wrapt", "scipy"))
    command = ["uv", "run", "--quiet", "--no-project", "--isolated", *needs, "python", "-m", module, step.__name__]
    done = subprocess.run([*command, *map(str, words)], cwd=_ROOT, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def serve(steps: Iterable[Callable[..., Any]], main: Callable[..., int]) -> None:
    """Run the step that the command line names, or else the tool."""
    named = {step.__name__: step for step in steps}
    if not sys.argv[1:] or sys.argv[1] not in named:
        sys.exit(main(*sys.argv[1:]))
    import transformers

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(50)
    transformers.logging.disable_progress_bar()
    print(json.dumps(named[sys.argv[1]](*map(Path, sys.argv[2:]))))


def write(file: Path, table: dict[str, Any]) -> None:
    """As JSON, with a line for each entry."""
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in sorted(table.items()))
    file.write_text("{\n" + ",\n".join(lines) + "\n}\n")
