"""`run --record` and `try` on real scripts: they stop early, and leave what the user has as it was."""

import json
import os
import subprocess
import sys

import pytest

SCRIPT = """
import transformers
from compatfix.probes.kit import data, models, training
saving = {"output_dir": "out", "save_strategy": "steps", "save_steps": 1, "report_to": ["tensorboard"]}
model, rows = models.bert("ForSequenceClassification"), data.classes(16)
model.classifier.weight.data.fill_(0.01)
trainer = training.trainer_for(model, rows, gradient_accumulation_steps=2, max_steps=1000, **saving)
trainer.train()
raise SystemExit(7)
"""


@pytest.mark.on(transformers=("5.27.1",), uv=())
def test_try_compares_with_another_release_and_leaves_everything_as_it_was(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "compatfix", "try", "transformers==5.27.0", "--unpatched", "--", "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "The same for the first 3 steps.\n"), done.stderr
    assert "transformers==5.27.0" in done.stderr and os.listdir(tmp_path) == ["train.py"]


@pytest.mark.on(transformers=("5.27.1",))
def test_run_records_the_first_steps_and_stops(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "compatfix", "run", "--record", "a.json", "--unpatched", "train.py"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 0
    record = json.loads((tmp_path / "a.json").read_text())
    (part,) = record["parts"]
    assert record["private"] and "digest" in part["trace"]["steps"][0]["data"]["labels"]
    assert (part["applied"], part["last_step"], sorted(os.listdir(tmp_path))) == (
        ["run-record"],
        3,
        ["a.json", "train.py"],
    )


MAKING = """
import accelerate, torch, transformers
from compatfix.probes.kit import data, models, training
model, rows = models.llama(), data.tokens(16)
"""
SAVING = """
trainer = training.trainer_for(model, rows{}, output_dir="out")
transformers.trainer_utils.get_last_checkpoint(trainer.args.output_dir)
try:
    trainer.train()
finally:
    trainer.save_model("final")
    model.save_pretrained("final")
"""
UNPREPARED = """
accelerator, optimizer = accelerate.Accelerator(cpu=True), torch.optim.SGD(model.parameters(), 0.1)
accelerator.backward(accelerator.prepare(model)(**data.collate(rows)).loss)
optimizer.step()
model.save_pretrained("final")
"""


@pytest.mark.on(transformers=("5.27.1",))
@pytest.mark.parametrize(
    ("script", "status"),
    [(SAVING.format(""), 0), (SAVING.format(" + [{}] * 99"), 1), (UNPREPARED, 0)],
    ids=["finally", "finally after a crash", "an optimizer that is not prepared"],
)
def test_the_model_of_a_real_run_is_not_saved_over(script, status, tmp_path):
    (tmp_path / "final").mkdir()
    command = [sys.executable, "-m", "compatfix", "run", "--record", "a.json", "-c", MAKING + script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, os.listdir(tmp_path / "final")) == (status, []), done.stderr


@pytest.mark.on(transformers=("5.27.1",), uv=())
def test_try_blames_no_release_for_a_script_without_a_seed(tmp_path):
    script = f"{MAKING}torch.seed(); model.lm_head.reset_parameters(); training.trainer_for(model, rows).train()"
    command = [sys.executable, "-m", "compatfix", "try", "iniconfig==2.0.0", "--bisect", "--", "-c", script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "") and "two runs of the script" in done.stderr
