"""Count the starts of a script that stands in for nvidia-smi, with the state labelled as CUDA."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

import torch
from accelerate import PartialState

from compatfix.probes import Finding


def probe() -> Finding:
    folder = Path(tempfile.mkdtemp())
    starts, script = folder / "starts", folder / "nvidia-smi"
    starts.touch()
    script.write_text(f"#!/bin/sh\necho started >> '{starts}'\necho '1, A GPU'\n")
    script.chmod(0o700)
    os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"
    PartialState().device = torch.device("cuda")
    for _ in range(10):
        PartialState()
    count = len(starts.read_text().split())
    return Finding(count > 1, f"{count} starts for 10 uses of the state")
