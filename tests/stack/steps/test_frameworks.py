"""Real LLaMA-Factory, from its own entry point."""

import importlib.machinery
import importlib.util
import json
import sys
from functools import partial

import pytest
import torch
import transformers

import compatfix
from compatfix.probes.kit import models

pytestmark = pytest.mark.on(llamafactory=())
SETTINGS = {
    "DPO": {"stage": "dpo", "dataset": "pairs"},
    "label smoothing": {"stage": "sft", "dataset": "answers", "label_smoothing_factor": 0.1},
}


def prepare(folder):
    from compatfix.probes.kit import preferences

    models.llama().save_pretrained(folder / "model")
    preferences.tokenizer().save_pretrained(folder / "model")
    answer = lambda number: " ".join(f"t{20 + one}" for one in range(1 + number))  # noqa: E731
    rows = [{"instruction": f"t{4 + n}", "input": "", "output": answer(n), "worse": "t9 t8"} for n in range(8)]
    (folder / "rows.json").write_text(json.dumps(rows))
    ranked = {"ranking": True, "columns": {"chosen": "output", "rejected": "worse"}}
    sets = {"answers": {"file_name": "rows.json"}, "pairs": {"file_name": "rows.json", **ranked}}
    (folder / "dataset_info.json").write_text(json.dumps(sets))
    # It imports torchaudio, which text needs not, and which has no build for every torch.
    sys.modules["torchaudio"] = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("torchaudio", None))


def first_step(folder, settings, batch):
    from llamafactory.train.tuner import run_exp

    places = {"model_name_or_path": folder / "model", "dataset_dir": folder, "output_dir": folder / "trained"}
    sizes = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": 8 // batch, "max_steps": 1}
    sgd = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.0, "finetuning_type": "full"}
    plain = {"template": "empty", "do_train": True, "use_cpu": True, "overwrite_output_dir": True, "report_to": "none"}
    run_exp({**{name: str(path) for name, path in places.items()}, **sizes, **sgd, **plain, **settings})
    after = transformers.AutoModelForCausalLM.from_pretrained(folder / "trained").parameters()
    return torch.cat([(old - new).detach().flatten() for old, new in zip(models.llama().parameters(), after)])


@pytest.mark.parametrize("case", SETTINGS)
def test_four_micro_batches_equal_one_batch(case, tmp_path):
    def error():
        whole, accumulated = map(partial(first_step, tmp_path, SETTINGS[case]), (8, 2))
        return float((accumulated - whole).norm() / whole.norm())

    prepare(tmp_path)
    compatfix.apply(only=["trl-optional-packages", "trl-warnings-issued"])  # or its TRL cannot be imported here
    stock = error()
    compatfix.apply()
    assert error() < 1e-3 < stock
    # The empty template adds no eos.
    assert {one.partition(":")[0] for one in compatfix.status().warnings} <= {"no-end-token"}


@pytest.mark.on(trl=("0.23.0", "1.0.0"))
def test_trls_dft_loss_is_not_taken_for_the_users_own(said):
    from compatfix.probes.kit import preferences

    compatfix.apply(strict=True)
    trainer = preferences.trainer_for("SFT", loss_type="dft", per_device_train_batch_size=8, max_steps=1)
    batch = next(iter(trainer.get_train_dataloader()))
    mean = trainer.compute_loss_func(trainer.model(batch["input_ids"]), batch["labels"]).item()
    assert trainer.train().training_loss == pytest.approx(mean, rel=1e-4) and not said("cannot tell")
