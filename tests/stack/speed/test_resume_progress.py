"""The progress bar of a resume on a stream changes nothing but what is printed."""

import io
from contextlib import redirect_stderr

import pytest
import torch

import compatfix
from compatfix.probes.kit import data, scoring, training

pytestmark = pytest.mark.on(transformers=("4.38.0",))
WORKERS = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
SHARDED = {"accelerator_config": {"dispatch_batches": False}}


@pytest.mark.parametrize("options", [{}, WORKERS, SHARDED], ids=["dispatched", "workers", "sharded"])
def test_the_same_batches_and_random_state_with_and_without_it(options):
    rows = data.Stream(data.tokens(10))
    whole = training.trainer_for(scoring.Echo(), rows, max_steps=3, save_strategy="steps", save_steps=3, **options)
    whole.train()
    checkpoint = training.without_rng_state(f"{whole.args.output_dir}/checkpoint-3")

    def resumed(disable_tqdm=False):
        with redirect_stderr(io.StringIO()) as shown:
            trainer = training.trainer_for(scoring.Echo(), rows, max_steps=7, disable_tqdm=disable_tqdm, **options)
            trainer.train(checkpoint)
        return trainer.model.seen, torch.rand(1).item(), shown.getvalue().count("checkpoint:   0%")

    compatfix.apply(exclude=["resume-progress"], strict=True)
    *expected, bars = resumed()
    assert len(expected[0]) == 8 and not bars
    compatfix.apply(strict=True)
    assert resumed() == (*expected, 1)
    assert resumed(disable_tqdm=True) == (*expected, 0)
