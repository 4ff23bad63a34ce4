"""A model with dropout that trains in milliseconds, and runs of it."""

import random

import numpy
import torch

from compatfix.probes.kit import data, training


class Small(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.seen = torch.nn.Linear(data.WIDTH, 2), []

    def forward(self, input_ids, labels):
        self.seen += data.numbers(input_ids)
        return {"loss": self.layer(torch.nn.functional.dropout(labels / 50, 0.3)).square().mean()}


def noisy(rows):
    """Draws from all three global generators."""
    batch = data.collate(rows)
    noise = torch.rand(batch["labels"].shape) + random.random() + numpy.random.rand()
    return {**batch, "labels": batch["labels"] + 9 * noise}


def trainer_for(rows, collate=data.collate, cls=None, **options):
    options = {"save_strategy": "steps", "save_steps": 1, "learning_rate": 0.05, "max_steps": 7, **options}
    return training.trainer_for(Small(), rows, cls, {"data_collator": collate}, **options)


def trained(rows, resume=None, **options):
    trainer = trainer_for(rows, **options)
    trainer.train(resume)
    return trainer


def weights(trainer):
    return trainer.model.layer.weight.tolist()


def shared_folder():
    folder = [training.arguments().output_dir]  # which also joins the ranks
    if torch.distributed.is_initialized():
        torch.distributed.broadcast_object_list(folder)
    return folder[0]


def wait_for_all():
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
