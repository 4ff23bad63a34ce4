"""On two ranks, load an optimizer's state as a resume does."""

from __future__ import annotations

import tempfile

import torch

from compatfix.probes import Finding, crashes
from compatfix.probes.kit import ranks, scoring, training


def _load() -> Finding:
    trainer, folder = training.trainer_for(scoring.Echo(), None), tempfile.mkdtemp()
    trainer.create_optimizer_and_scheduler(1)
    trainer.model.weight.backward()
    trainer.optimizer.step()
    torch.save(trainer.optimizer.state_dict(), f"{folder}/optimizer.pt")
    torch.save(trainer.lr_scheduler.state_dict(), f"{folder}/scheduler.pt")
    return crashes(lambda: trainer._load_optimizer_and_scheduler(folder), "restore data location", "the state loads")


def probe() -> Finding:
    return ranks.on_two_ranks(_load)
