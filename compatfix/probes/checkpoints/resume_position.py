"""Resume after three steps of four batches, in epochs of ten."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from compatfix.probes import Finding
from compatfix.probes.kit import data, resuming


class _InOrder(transformers.Trainer):
    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        return torch.utils.data.SequentialSampler(self.train_dataset)


def probe() -> Finding:
    return resuming.same_batches(data.tokens(20), stop=3, cls=_InOrder, gradient_accumulation_steps=4, max_steps=4)
