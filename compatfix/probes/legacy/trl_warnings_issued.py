"""Make TRL's DPO trainer."""

from __future__ import annotations

import compatfix
from compatfix.probes import Finding, crashes
from compatfix.probes.kit import pairs


def probe() -> Finding:
    compatfix.apply(only=["trl-removed-imports"])  # up to TRL 0.22, that clash comes first
    return crashes(lambda: pairs.trl_trainer("DPO"), "warnings_issued", "the DPO trainer is made")
