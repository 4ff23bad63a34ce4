"""`compatfix run`: start a command so that it, and every Python process under it, calls `apply()` first."""

from __future__ import annotations

import os
import shutil
import sys
from typing import Any

from compatfix.core import catalogue, declarations
from compatfix.errors import CompatfixError

_STARTUP = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "startup")
_FLAGS = {"--loss": declarations.LOSS, "--shifts-labels": declarations.SHIFTS, "--check": declarations.CHECK}
_USAGE = (
    "compatfix run [--loss mean|scaled] [--shifts-labels yes|no] [--check] [--] (SCRIPT.py | -m MODULE | COMMAND) "
    "[ARGS...]"
)


def register(commands: Any) -> None:
    """Add the command to the parser's help. `launch` reads its arguments itself."""
    commands.add_parser(
        "run",
        usage=_USAGE,
        help="run a script or a launcher with the fixes applied",
        description="Runs a script, a module or a launcher such as torchrun with the fixes applied in every Python "
        "process that it starts. On several nodes, use it on each. --loss and --shifts-labels declare what a loss of "
        "your own is, as trainer.loss_is_scaled_for_ga and trainer.loss_shifts_labels do. --check runs "
        "compatfix.check() when the script calls train(), prints the verdict and stops.",
    )


def launch(words: list[str]) -> int:
    """Become the command, so that its arguments, signals and exit status need no passing on."""
    import signal

    settings, words = _settings(words)
    command = _command(words[1:] if words[:1] == ["--"] else words)
    declarations.validate()
    catalogue.excluded_by_environment()  # a misspelt id stops here, not in each worker
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path != _STARTUP]
    paths = [_STARTUP, *(paths if any(paths) else ())]
    environment = {**os.environ, **settings, "PYTHONPATH": os.pathsep.join(paths)}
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


def _settings(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """The variables that the leading flags stand for, and the words after them. Other flags are Python's."""
    settings, words = {}, words[:]
    while words and (flag := words[0].partition("="))[0] in _FLAGS:
        variable, words = _FLAGS[flag[0]], words[1:]
        takes_next = not flag[1] and variable != declarations.CHECK
        value = (words.pop(0) if words else "") if takes_next else flag[2] if flag[1] else "yes"
        declarations.meaning(variable, value or "nothing", flag[0])
        settings[variable] = value
    return settings, words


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
