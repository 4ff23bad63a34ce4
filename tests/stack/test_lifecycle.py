"""apply, revert and status on the real libraries."""

import inspect
import json
import os
import subprocess
import sys
import textwrap

import pytest
import torch
import transformers

import compatfix
from compatfix.probes.kit import data, models, training

pytestmark = pytest.mark.on(transformers=("4.38.0",))


def classifier_fault(**options):
    model = models.bert("ForMaskedLM")
    rows = data.tokens(8, ragged=True)
    return training.against_one_batch(model, rows, training.same_position, gradient_accumulation_steps=4, **options)


def attributes():
    import accelerate

    classes = [transformers.Trainer, transformers.Seq2SeqTrainer, transformers.PreTrainedModel, accelerate.Accelerator]
    classes += [transformers.TrainingArguments, transformers.Seq2SeqTrainingArguments, transformers.HfArgumentParser]
    return [dict(vars(cls)) for cls in classes] + [dict(getattr(transformers.modeling_utils, "LOSS_MAPPING", {}))]


def test_revert_restores_every_attribute_and_the_behaviour():
    stock = classifier_fault()
    before = attributes()
    compatfix.apply(strict=True)
    once = attributes()
    compatfix.apply()
    assert attributes() == once != before
    assert not compatfix.status().ids("displaced", "failed")
    assert classifier_fault() is None
    compatfix.revert()
    assert attributes() == before
    assert classifier_fault() == stock is not None


def test_apply_before_the_import_while_threads_race_with_it():
    script = """
        import sys, threading, compatfix
        assert compatfix.apply(only=["gradient-accumulation"])["gradient-accumulation"].state == "pending"
        assert "torch" not in sys.modules and "transformers" not in sys.modules
        def apply_often():
            while "transformers.trainer" not in sys.modules:
                compatfix.apply(strict=True)
                threading.Event().wait(0.2)
            compatfix.apply(strict=True)
        threads = [threading.Thread(target=apply_often) for _ in range(2)]
        [thread.start() for thread in threads]
        import transformers.trainer
        [thread.join() for thread in threads]
        assert not compatfix.status().ids("failed", "displaced")
        assert all("debatable behaviour" in fix.detail for fix in compatfix.status() if fix.state == "excluded")
        assert compatfix.status()["gradient-accumulation"].state == "applied"
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr


def test_a_method_rebuilt_from_its_source_is_reported_as_displaced(said):
    stock = transformers.Trainer.training_step
    compatfix.apply()
    assert inspect.getsource(transformers.Trainer.training_step) == inspect.getsource(stock)
    transformers.Trainer.training_step = stock
    assert compatfix.status()["gradient-accumulation"].state == "displaced"
    patched = classifier_fault()
    assert said("other code replaced Trainer.training_step")
    compatfix.revert()
    assert transformers.Trainer.training_step is stock
    assert classifier_fault() == patched


def test_a_backend_that_was_never_run_is_left_alone(said):
    class OnApex(transformers.Trainer):
        """Claims apex as the run starts, and then trains without it."""

        def train(self, **options):
            self.use_apex = True
            return super().train(**options)

        def get_train_dataloader(self):
            self.use_apex = False
            return super().get_train_dataloader()

    stock = classifier_fault()
    compatfix.apply()
    assert classifier_fault(cls=OnApex) == stock
    assert len(said("apex")) == 1
    assert "not applied" in str(compatfix.status()["gradient-accumulation"])
    assert classifier_fault() is None
    assert compatfix.status()["gradient-accumulation"].state == "applied"


def test_only_the_record_holds_anything_of_compatfix(tmp_path):
    compatfix.apply()
    old = {"evaluation_strategy": "no", "warmup_ratio": 0.5, "overwrite_output_dir": True}
    trainer = training.trainer_for(models.llama(), data.tokens(12), gradient_accumulation_steps=4, max_steps=2, **old)
    trainer.train()
    trainer.save_model(tmp_path)
    trainer.state.save_to_json(tmp_path / "state.json")
    torch.save(trainer.model, tmp_path / "pickled.pt")
    assert [file.name for file in tmp_path.iterdir() if b"compatfix" in file.read_bytes()] == ["compatfix.json"]
    assert torch.load(tmp_path / "training_args.bin", weights_only=False).gradient_accumulation_steps == 4


@pytest.mark.on(transformers=("4.46.0", "4.46.1"))
@pytest.mark.parametrize(
    "launcher",
    [[], ["--", "torchrun", "--nproc_per_node=2", "--master_addr=127.0.0.1"], ["--", "accelerate", "launch", "--cpu"]],
    ids=["directly", "torchrun", "accelerate"],
)
def test_run_reaches_a_script_that_never_imports_compatfix(launcher, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import os, pathlib, transformers\n"
        "model = transformers.PreTrainedModel(transformers.BertConfig())\n"
        "model.loss_function = abs\n"
        "pathlib.Path('rank' + os.environ.get('RANK', '0')).touch()\n"
    )
    command = [sys.executable, "-m", "compatfix", "run", *launcher, str(script)]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert len(list(tmp_path.glob("rank*"))) == 1 + ("torchrun" in launcher)
    assert done.stderr.count("compatfix: patching") == 1


@pytest.mark.on(transformers=("5.27.1",))
@pytest.mark.parametrize(("flags", "status", "words"), [([], 1, "--loss mean"), (["--loss", "mean"], 0, "consistent")])
def test_run_checks_a_script_in_place_of_training_it(flags, status, words, tmp_path):
    script = """
        import transformers
        from compatfix.probes.kit import data, models, training
        class Mine(transformers.Trainer):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                return training.next_token(model, inputs, reduction="sum") / inputs["labels"].numel()
        training.trainer_for(models.llama(), data.tokens(8), Mine, gradient_accumulation_steps=4).train()
        print("trained")
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    command = [sys.executable, "-m", "compatfix", "run", *flags, "--check", "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert (done.returncode, words in done.stdout, "trained" in done.stdout.split()) == (status, True, False), done


@pytest.mark.on(transformers=("5.27.1",))
def test_doctor_verify_proves_every_fault():
    command = [sys.executable, "-m", "compatfix", "doctor", "--verify", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    affected = [fix for fix in json.loads(done.stdout)["fixes"] if fix["affected"] and fix["mended"]]
    assert done.returncode == 0
    assert {(fix["unpatched"], fix["patched"]) for fix in affected} == {("broken", "fine")}
