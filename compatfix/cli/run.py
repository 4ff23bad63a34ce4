"""`compatfix run`: start a command so that it, and every Python process under it, calls `apply()` first."""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from compatfix.cli import console
from compatfix.comparing import RECORD, capturing, diverting
from compatfix.comparing.calls import journal
from compatfix.core import catalogue, declarations, settings
from compatfix.core.declarations import SCRATCH
from compatfix.errors import CompatfixError

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
_FLAGS = {"--loss": declarations.LOSS, "--shifts-labels": declarations.SHIFTS, "--check": declarations.CHECK}
NOTHING = "took no optimizer step, and called no model, tokenizer or pipeline of transformers"
_USAGE = (
    "compatfix run [--loss mean|scaled] [--shifts-labels yes|no] [--check]\n"
    "         [--record FILE.json] [--unpatched]\n"
    "         [--] (SCRIPT.py | -m MODULE | COMMAND) [ARGS...]"
)


def register(commands: Any) -> None:
    """Add the command to the parser's help. `launch` reads its arguments itself."""
    commands.add_parser(
        "run",
        usage=_USAGE,
        help="run a script or a launcher with the fixes applied",
        description="Runs a script, a module or a launcher such as torchrun with the fixes applied in every Python "
        "process that it starts. On several nodes, use it on each. --loss and --shifts-labels declare how a custom "
        "loss is scaled, as trainer.loss_is_scaled_for_ga and trainer.loss_shifts_labels do. --check runs "
        "compatfix.check() when the script calls train(), prints the verdict and stops. --record writes a private "
        "record of the calls to models and tokenizers for `compatfix diff`, and stops a training after three steps. "
        "--unpatched turns every fix off.",
    )


def launch(words: list[str]) -> int:
    """Become the command, so that its arguments, signals and exit status need no passing on."""
    variables, words = _settings(words)
    command = command_of(words[1:] if words[:1] == ["--"] else words)
    file, unpatched = variables.pop("--record", None), bool(variables.pop("--unpatched", None))
    if file is not None:
        return _recorded(command, Path(file), unpatched, variables)
    environment = _environment(variables, unpatched)
    try:
        if declarations.meaning(declarations.CHECK, environment.get(declarations.CHECK, ""), "--check"):
            return _checked(command, environment)
        if os.name == "nt":  # there exec returns to the shell at once
            signal.signal(signal.SIGINT, lambda *_: None)
            return subprocess.call(command, env=environment)
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execve(command[0], command, environment)
    except OSError as error:
        raise CompatfixError(f"cannot run {command[0]}: {error.strerror}") from error


def _checked(command: list[str], environment: dict[str, str]) -> int:
    with tempfile.TemporaryDirectory(prefix="compatfix-") as scratch:
        proof = Path(scratch, "checked")
        status = subprocess.call(command, env={**environment, declarations.CHECKED: str(proof)})
        if status == 0 and not proof.exists():
            raise CompatfixError("nothing was checked: the command ended without calling Trainer.train()")
    return status if status >= 0 else 128 - status


def _environment(variables: dict[str, str], unpatched: bool, packages: str = "") -> dict[str, str]:
    declarations.validate()
    choice = settings.choose()  # a misspelt id stops here, not in each worker
    excluded = {*choice.excluded, *(catalogue.INDEX.keys() - {RECORD} if unpatched else ())}
    if SCRATCH in variables:
        variables, excluded = {**variables, "COMPATFIX_DISABLE": ""}, excluded - {RECORD}
        choice = choice._replace(only=choice.only and [*choice.only, RECORD], excluded={})
    if unpatched or SCRATCH in variables:
        variables = {**variables, "COMPATFIX_EXCLUDE": ",".join(sorted(excluded))}
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path != _STARTUP]
    path = os.pathsep.join([_STARTUP, *filter(None, [packages]), *(paths if any(paths) else ())])
    return {**os.environ, **variables, settings.INHERIT: json.dumps(choice), "PYTHONPATH": path}


def record(
    command: list[str],
    file: Path,
    unpatched: bool,
    variables: dict[str, str],
    packages: str = "",
    call: Callable[..., int] = console.call,
) -> int | None:
    """Run the command, and give its status: None if it ended well, but left nothing to record."""
    with tempfile.TemporaryDirectory(prefix="compatfix-") as scratch:
        environment = _environment({**variables, **capturing.environment(scratch)}, unpatched, packages)
        try:
            status = call(command, env=environment)
            if recorded := journal.collect(Path(scratch), status):
                file.write_text(json.dumps(recorded, indent=1) + "\n", encoding="ascii")
                return status
        except OSError as error:
            raise CompatfixError(f"{error.filename}: {error.strerror}") from error
        finally:
            diverting.remove_made_folders(Path(scratch))
    return status or None


def _recorded(command: list[str], file: Path, unpatched: bool, variables: dict[str, str]) -> int:
    if declarations.CHECK in variables:
        raise CompatfixError("--check takes the place of training, so it cannot be combined with --record")
    if file.suffix != ".json" or file.is_dir() or not file.parent.is_dir():
        raise CompatfixError(f"--record takes a .json file in a folder that exists, not {str(file)!r}")
    status = record(command, file, unpatched, variables)
    if status is None:
        raise CompatfixError(f"the command {NOTHING}, so {file} was not written")
    return status if status >= 0 else 128 - status


def _settings(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """The leading flags, each under the variable that it stands for if it has one, and the words after them."""
    variables, words = {}, words[:]
    while words and (flag := words[0].partition("="))[0] in (*_FLAGS, "--record", "--unpatched"):
        variable, words = _FLAGS.get(flag[0], flag[0]), words[1:]
        if flag[1] and variable == "--unpatched":
            raise CompatfixError("--unpatched takes no value")
        takes_next = not flag[1] and variable not in (declarations.CHECK, "--unpatched")
        value = (words.pop(0) if words else "") if takes_next else flag[2] if flag[1] else "yes"
        if flag[0] in _FLAGS:
            declarations.meaning(variable, value or "nothing", flag[0])
        variables[variable] = value
    return variables, words


def command_of(words: list[str]) -> list[str]:
    """The program and its arguments."""
    if not words:
        raise CompatfixError(f"nothing to run. Usage: {' '.join(_USAGE.split())}")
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
