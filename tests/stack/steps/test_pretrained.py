"""Pretrained models, downloaded from the hub once (about 600 MB)."""

import os
import runpy
from pathlib import Path

import pytest
import torch
import transformers

import compatfix
from compatfix.probes.kit import training


@pytest.mark.on(transformers=("5.27.1",))
def test_a_pretrained_vit_resumes_to_the_weights_of_an_unbroken_run():
    compatfix.apply()
    rows = [{"pixel_values": torch.randn(3, 224, 224), "labels": torch.tensor(number)} for number in range(3)]

    def run(resume=None, **options):
        model = transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
        options.update(per_device_train_batch_size=1, max_steps=3, optim="sgd", learning_rate=0.01)
        trainer = training.trainer_for(model, rows, **options)
        trainer.train(resume)
        return trainer

    whole = run(save_strategy="steps", save_steps=2)
    resumed = run(f"{whole.args.output_dir}/checkpoint-2")
    assert all(torch.equal(*pair) for pair in zip(whole.model.parameters(), resumed.model.parameters()))


@pytest.mark.on(transformers=("4.46.0", "4.46.1"))
def test_the_example_fine_tunes_a_compiled_model(tmp_path):
    example = Path(__file__).parents[3] / "examples" / "compiled_fine_tune.py"
    os.chdir(tmp_path)
    plain, losses = runpy.run_path(str(example))["main"]()
    assert losses[0] == pytest.approx(plain, rel=1e-3)
    assert losses[-1] < losses[0]


@pytest.mark.on(transformers=("4.46.0",))
def test_the_readmes_losses_are_what_the_example_prints():
    root = Path(__file__).parents[3]
    released, patched, plain = runpy.run_path(str(root / "examples" / "same_losses.py"))["main"]().values()
    assert patched == pytest.approx(plain, abs=1e-3) and released[0] == pytest.approx(2 * plain[0], rel=1e-3)
    assert " ".join(f"{one:.3f}" for one in plain) in (root / "README.md").read_text()
