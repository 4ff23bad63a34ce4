"""Which fixes changed a number, without a wait for the device in a step."""

from __future__ import annotations

from typing import Any

import torch

from compatfix.core.state import process
from compatfix.training import runs

NOTICEABLE = 1e-4
_KEPT = 256  # numbers, before they are folded into one


class Changes:
    """Holds our factors against the release's. They are read when somebody asks what acted, and when the run ends."""

    def __init__(self, run: runs.Run) -> None:
        self._facts = process.facts
        self._ratios: dict[str, list[Any]] = {}
        self._facts.deferred.append(self._settle)
        run.callback(self._facts.deferred.remove, self._settle)
        run.callback(self._settle)

    def compare(self, fix_id: str, ours: Any, released: Any) -> None:
        """Note a number that the fix made, and the one that the release would have used."""
        if fix_id in self._facts.acted:
            return
        ratios = self._ratios.setdefault(fix_id, [])
        ratios.append(0 if released is None else ours / released)
        if len(ratios) > _KEPT:
            ratios[:] = [1 + _furthest(ratios)]

    def _settle(self) -> None:
        for fix_id, ratios in list(self._ratios.items()):
            if _furthest(ratios) > NOTICEABLE:
                self._facts.acted.setdefault(fix_id, "")
                if not self._facts.trial:
                    process.proofs.setdefault(fix_id, "")


def _furthest(ratios: list[Any]) -> Any:
    """From 1. A window without targets has the ratio 0/0, which is no change."""
    tensors = [ratio.float().mean() for ratio in ratios if isinstance(ratio, torch.Tensor)]
    plain = max((abs(ratio - 1) for ratio in ratios if not isinstance(ratio, torch.Tensor)), default=0)
    if not tensors:
        return plain
    return (torch.stack([one.to(tensors[0].device) for one in tensors]) - 1).abs().nan_to_num().max().clamp(min=plain)
