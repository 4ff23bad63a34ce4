"""Read the first epoch under two values of data_seed."""

from __future__ import annotations

from compatfix.probes import Finding
from compatfix.probes.kit import data, scoring, training


def _order(data_seed: int) -> list[int]:
    trainer = training.trainer_for(scoring.Echo(), data.tokens(12), data_seed=data_seed)
    return [number for batch in trainer.get_train_dataloader() for number in data.numbers(batch["input_ids"])]


def probe() -> Finding:
    try:
        same = _order(1) == _order(2)
    except NotImplementedError as error:  # 4.46 and later refuse the option on an accelerate that would ignore it
        return Finding(False, str(error).partition(". ")[0])
    return Finding(same, f"two values give {'the same order' if same else 'two orders'}")
