"""Messages to the user.

They go through `logging`, not `warnings`: with `-W error` a warning would stop a run that works without compatfix.
"""

from __future__ import annotations

import logging
import os

from compatfix.core import functions
from compatfix.core.state import process

logger = logging.getLogger("compatfix")

_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "LOCAL_RANK")


def on_main_rank() -> bool:
    """Whether the launcher made this process rank 0, or there is no launcher."""
    rank = next((os.environ[name] for name in _RANK_VARIABLES if name in os.environ), "0")
    return not rank.isdigit() or int(rank) == 0


def say_once(message: str, level: int = logging.WARNING, any_rank: bool = False, in_process: bool = False) -> None:
    """Log a message once a run, or once `in_process`. `any_rank` is for what may befall one rank alone."""
    said = process.said if in_process else process.facts.said
    if message not in said and not process.facts.trial:
        said.add(message)
        if any_rank or on_main_rank():
            logger.log(level, "compatfix: %s", message)


@functions.compile_time
def helped(fix_id: str, proof: str = "") -> None:
    """Note for `status()` alone that a fix has acted. That is enough where no number of a run can differ by it.

    torch.compile runs this while it traces, so code that `forward` reaches may call it.
    """
    if not process.facts.trial:
        process.proofs[fix_id] = proof or process.proofs.get(fix_id, "")


def acted(fix_id: str, was: str = "", now: str = "", proof: str = "") -> None:
    """Note that a fix changed an outcome. If the user should hear of it, say how it `was` and is `now`."""
    acts = process.facts.acted
    helped(fix_id, proof)
    acts.setdefault(fix_id, "")
    if was:
        sentence = f"{was} ({fix_id})" + (f"; {now}." if now else "")
        if sentence not in acts[fix_id]:
            acts[fix_id] = f"{acts[fix_id]} {sentence}".strip()
        say_once(sentence)


def alarm(message: str, any_rank: bool = False) -> None:
    """Warn of something wrong with the run, and keep it for the run's record. So it must name no path and no data."""
    if message not in process.facts.alarms:
        process.facts.alarms.append(message)
    say_once(message, any_rank=any_rank)
