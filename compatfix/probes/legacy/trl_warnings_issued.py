"""Make TRL's DPO trainer."""

from __future__ import annotations

from compatfix.probes import Finding, crashes
from compatfix.probes.kit import pairs


def probe() -> Finding:
    return crashes(lambda: pairs.trl_trainer("DPO"), "warnings_issued", "the DPO trainer is made")
