"""The input and output of a recorded script, which `try` runs several times."""

from __future__ import annotations

import itertools
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import IO

from compatfix.comparing import INTERRUPTED

_CHUNK, _KEPT = 2**16, 20_000  # bytes that are read at once, and that are kept of the output
_PATIENCE = 2.0  # seconds, for a process that outlives the script and holds its output open


def call(command: list[str], env: dict[str, str]) -> int:
    """As `subprocess.call`, but the first Ctrl-C ends only the command."""
    child = subprocess.Popen(command, env=env)
    try:
        return _wait(child)
    finally:
        child.kill()


def _wait(child: subprocess.Popen[bytes]) -> int:
    try:
        return child.wait()
    except KeyboardInterrupt:
        print("\nThe calls so far are kept. Press Ctrl-C again to give up.", file=sys.stderr, flush=True)
        time.sleep(_PATIENCE)
        with suppress(subprocess.TimeoutExpired):
            child.wait(5 * _PATIENCE)
        return INTERRUPTED[0]


class Console:
    """Each run gets the same piped input, and its output, prompts included, is shown on standard error."""

    def __init__(self) -> None:
        self._input: list[bytes] = []
        self._reading = threading.Lock()
        self._output = b""

    @property
    def output(self) -> str:
        """The end of the latest run's."""
        return self._output.decode(errors="replace")

    def call(self, command: list[str], env: dict[str, str]) -> int:
        """As `subprocess.call`. At a terminal, the user answers each run."""
        self._output, source = b"", None if os.isatty(0) else subprocess.PIPE
        env = {**env, "PYTHONUNBUFFERED": "1"}
        child = subprocess.Popen(command, 0, stdin=source, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=env)
        showing = threading.Thread(target=self._show, args=(child.stdout,), daemon=True)
        showing.start()
        if child.stdin:
            threading.Thread(target=self._feed, args=(child.stdin,), daemon=True).start()
        try:
            return _wait(child)
        finally:
            child.kill()
            showing.join(_PATIENCE)

    def _show(self, pipe: IO[bytes]) -> None:
        with pipe:
            while chunk := pipe.read(_CHUNK):
                self._output = (self._output + chunk)[-_KEPT:]
                with suppress(OSError):
                    os.write(2, chunk)

    def _feed(self, pipe: IO[bytes]) -> None:
        """Input is read only as fast as a run takes it, since it may never end."""
        with suppress(OSError), pipe:
            for chunk in itertools.takewhile(bool, map(self._chunk, itertools.count())):
                while chunk:
                    chunk = chunk[pipe.write(chunk) :]

    def _chunk(self, number: int) -> bytes:
        """An earlier run's thread may still be waiting for this very chunk."""
        if number == len(self._input):
            with self._reading:
                if number == len(self._input):
                    self._input.append(os.read(0, _CHUNK))
        return self._input[number]
