"""`compatfix run`: start a command so that it, and every Python process under it, calls `apply()` first."""

from __future__ import annotations

import os
import shutil
import sys
from typing import Any

from compatfix.core import catalogue
from compatfix.errors import CompatfixError

_STARTUP = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "startup")
_USAGE = "compatfix run [--] (SCRIPT.py | -m MODULE | COMMAND) [ARGS...]"


def register(commands: Any) -> None:
    """Add the command to the parser's help. `launch` reads its arguments itself."""
    commands.add_parser(
        "run",
        usage=_USAGE,
        help="run a script or a launcher with the fixes applied",
        description="Runs a script, a module or a launcher such as torchrun with the fixes applied in every Python "
        "process that it starts. On several nodes, use it on each.",
    )


def launch(words: list[str]) -> int:
    """Become the command, so that its arguments, signals and exit status need no passing on."""
    import signal

    command = _command(words[1:] if words[:1] == ["--"] else words)
    catalogue.excluded_by_environment()  # a misspelt id stops here, not in each worker
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path != _STARTUP]
    paths = [_STARTUP, *(paths if any(paths) else ())]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    try:
        if os.name == "nt":  # there exec returns to the shell at once
            import subprocess

            signal.signal(signal.SIGINT, lambda *_: None)
            return subprocess.call(command, env=environment)
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execve(command[0], command, environment)
    except OSError as error:
        raise CompatfixError(f"cannot run {command[0]}: {error.strerror}") from error


def _command(words: list[str]) -> list[str]:
    if not words:
        raise CompatfixError(f"nothing to run. Usage: {_USAGE}")
    first = words[0]
    if first.startswith("-"):
        return [sys.executable, *words]
    if os.path.isfile(first) and (first.endswith((".py", ".pyz")) or not os.access(first, os.X_OK)):
        return [sys.executable, *words]
    # An environment that is not activated still has its launchers beside its Python.
    program = shutil.which(first) or shutil.which(first, path=os.path.dirname(sys.executable))
    if program:
        return [program, *words[1:]]
    if os.path.exists(first):
        return [sys.executable, *words]
    raise CompatfixError(f"no such script or command: {first}")
