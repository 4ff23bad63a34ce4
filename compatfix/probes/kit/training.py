"""A Trainer that records each step without moving the weights, and plain PyTorch to hold it against."""

from __future__ import annotations

import copy
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch.nn.functional import cross_entropy

from compatfix.probes.kit import data

Objective = Callable[[Any, data.Row], Any]  # a model and a batch, to the mean loss


def arguments(**options: Any) -> Any:
    """Quiet TrainingArguments for the CPU."""
    cpu = "use_cpu" if "use_cpu" in transformers.TrainingArguments.__dataclass_fields__ else "no_cuda"
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1, cpu: True}
    plain = {"per_device_train_batch_size": 2, "max_grad_norm": 0.0, "remove_unused_columns": False}
    ranks = {"ddp_find_unused_parameters": False} if "RANK" in os.environ else {}
    folder = options.pop("output_dir", None) or tempfile.mkdtemp()
    return options.pop("cls", transformers.TrainingArguments)(folder, **{**quiet, **plain, **ranks, **options})


def trainer_for(model: Any, rows: Any, cls: Any = None, parts: dict[str, Any] | None = None, **options: Any) -> Any:
    """A trainer. `options` go to its arguments, and `parts` to the trainer itself."""
    parts = {"data_collator": data.collate, **(parts or {})}
    trainer = (cls or transformers.Trainer)(model=model, args=arguments(**options), train_dataset=rows, **parts)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def gradient_of(parameters: Any) -> Any:
    """All gradients as one vector."""
    trained = [weight for weight in parameters if weight.requires_grad]
    return torch.cat([torch.zeros(one.numel()) if one.grad is None else one.grad.flatten().float() for one in trained])


@dataclass
class Step:
    """One optimizer step: the rows of each of its micro-batches, its gradient and its logged loss."""

    batches: list[list[int]] = field(default_factory=list)
    gradient: Any = None
    loss: float = float("nan")

    @property
    def rows(self) -> list[int]:
        """The rows of the whole window."""
        return [row for batch in self.batches for row in batch]


def record(model: Any, rows: Any, cls: Any = None, parts: Any = None, resume: Any = None, **options: Any) -> list[Step]:
    """Train with an optimizer that only takes notes."""
    steps = [Step()]

    class Notes(torch.optim.SGD):
        def step(self, closure: Any = None) -> None:
            steps[-1].gradient = gradient_of(self.param_groups[0]["params"])
            steps.append(Step())

    class Watched(cls or transformers.Trainer):  # type: ignore[misc]
        def floating_point_ops(self, inputs: Any) -> int:  # called once for every batch that was trained on
            steps[-1].batches.append(data.numbers(inputs["input_ids"]))
            return 0

    Watched.__name__ = Watched.__mro__[1].__name__
    optimizer = Notes([weight for weight in model.parameters() if weight.requires_grad], lr=0.0)
    trainer = trainer_for(model, rows, Watched, {"optimizers": (optimizer, None), **(parts or {})}, **options)
    trainer.train(resume_from_checkpoint=resume)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    for step, loss in zip(reversed(steps[:-1]), reversed(losses)):
        step.loss = loss
    return steps[:-1]


def next_token(model: Any, batch: data.Row, **options: Any) -> Any:
    """The mean loss of predicting each label from the position before it."""
    logits = model(**batch)["logits"][:, :-1]
    return cross_entropy(logits.flatten(0, -2), batch["labels"][:, 1:].flatten(), **options)


def same_position(model: Any, batch: data.Row, **options: Any) -> Any:
    """The mean loss of predicting each label from its own position or row."""
    return cross_entropy(model(**batch)["logits"].flatten(0, -2), batch["labels"].flatten(), **options)


def deviation(step: Step, model: Any, loss: Any, tolerance: float = 1e-3) -> str | None:
    """How a step differs from this loss of a model and its gradient; None if it does not."""
    model.zero_grad()
    loss.backward()
    wanted = gradient_of(model.parameters())
    scale, logged = float(step.gradient.norm() / wanted.norm()), step.loss / loss.item()
    turn = float((step.gradient / scale - wanted).norm() / wanted.norm())
    if abs(scale - 1) < tolerance and turn < tolerance and abs(logged - 1) < tolerance:
        return None
    direction = f" and {turn:.0%} off in direction" if not turn < tolerance else ""
    return f"gradient x{scale:.3f}{direction}, logged loss x{logged:.3f}"


def against_one_batch(model: Any, rows: list[data.Row], objective: Objective, **options: Any) -> str | None:
    """Train, and give the first step's deviation from plain PyTorch on its whole window as one batch."""
    twin = copy.deepcopy(model).train()
    if "num_train_epochs" not in options:
        options.setdefault("max_steps", 1)
    steps = record(model, data.Stream(rows) if options.pop("stream", False) else rows, **options)
    if not steps:
        raise RuntimeError("Trainer made no step")
    windows = ((step, data.collate([rows[number] for number in step.rows])) for step in steps)
    return next(filter(None, (deviation(step, twin, objective(twin, batch)) for step, batch in windows)), None)


def without_rng_state(checkpoint: str) -> str:
    """The checkpoint, less the file whose loading is a bug of its own."""
    os.remove(os.path.join(checkpoint, "rng_state.pth"))
    return checkpoint
