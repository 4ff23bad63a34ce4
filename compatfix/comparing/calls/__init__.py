"""The calls that cross between a program and the libraries, as `run --record` notes them and `diff` compares them.

`following` wraps them in the recorded process, and the `journal` carries them out of it. `matching` and `causes` read
them, and need no torch.
"""

from __future__ import annotations

from typing import Any

EACH_PLACE = 16  # calls that are kept
CRASH = "crash"  # the `what` and `stage` of a last entry, which is no call: the error that ended the program
Entry = dict[str, Any]  # one call; docs/run-record.md has its keys
Leaves = dict[str, dict[str, Any]]  # the summary of a value: its parts by their paths
