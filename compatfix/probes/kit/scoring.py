"""A model whose output tells the rows apart, and options whose names differ by release."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from compatfix.probes.kit import data, training


class Echo(torch.nn.Module):
    """Predicts each row's number, and has their mean for its loss. `seen` lists the rows in order."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seen: list[int] = []

    def forward(self, input_ids: Any, labels: Any) -> Any:
        self.seen += data.numbers(input_ids)
        torch.rand(1)  # moves the random state, as dropout does
        numbers = input_ids[:, 0] - 4.0
        return {"loss": numbers.mean() + self.weight, "logits": numbers}


def _has(option: str) -> bool:
    return option in transformers.TrainingArguments.__dataclass_fields__


def by_length() -> dict[str, Any]:
    """The option that groups rows by length."""
    return (
        {"train_sampling_strategy": "group_by_length"} if _has("train_sampling_strategy") else {"group_by_length": True}
    )


def with_scores(scores: list[float], cls: Any = None, **options: Any) -> Any:
    """A trainer that gets these scores, one a step, and keeps the best model. Its weight is minus the step."""

    def metrics(predictions: Any) -> dict[str, float]:
        return {"score": scores[trainer.state.global_step - 1]}

    evaluating = {"eval_strategy" if _has("eval_strategy") else "evaluation_strategy": "steps", "eval_steps": 1}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "score", "save_strategy": "steps"}
    stepping = {"optim": "sgd", "learning_rate": 1.0, "lr_scheduler_type": "constant", "max_steps": len(scores)}
    parts = {"eval_dataset": data.tokens(2), "compute_metrics": metrics}
    trainer = training.trainer_for(Echo(), data.tokens(8), cls, parts, **{**evaluating, **best, **stepping, **options})
    return trainer


WORKERS = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
