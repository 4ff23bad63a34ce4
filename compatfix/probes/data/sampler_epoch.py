"""Shard a batch sampler for the first of two ranks, and read two epochs."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from accelerate import Accelerator, data_loader

from compatfix.probes import Finding


class Rotating:
    """Batches of two rows out of eight, which begin at the epoch's number."""

    batch_size, drop_last, epoch, sampler = 2, False, 0, None

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return 4

    def __iter__(self) -> Iterator[list[int]]:
        yield from torch.arange(8).roll(-self.epoch).view(4, 2).tolist()


def probe() -> Finding:
    Accelerator(cpu=True)
    whole = torch.utils.data.DataLoader(range(8), batch_sampler=Rotating())
    loader = data_loader.prepare_data_loader(whole, num_processes=2, process_index=0)
    first, second = (torch.cat(list(loader)).tolist() for _ in range(2))
    return Finding(first == second, f"the first epoch has examples {first}, the second {second}")
