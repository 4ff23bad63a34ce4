"""Real DeepSpeed on two CPU ranks."""

import os
from functools import partial

import pytest
import torch
import transformers

import compatfix
from compatfix.probes.kit import data, models, ranks
from compatfix.probes.kit.training import next_token, same_position
from compatfix.training.runs.loop import innermost

from .. import replay
from .test_ranks import averaging

pytestmark = pytest.mark.on(deepspeed=())
zero_3 = pytest.mark.on(deepspeed=("0.16.0",))  # before, it needs a GPU
CASES = {
    "llama": (models.llama, data.tokens(24, ragged=True), next_token),
    "classifier": (partial(models.bert, "ForSequenceClassification"), data.classes(24), same_position),
}


@pytest.fixture(autouse=True, scope="module")
def imported_once():
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_SIZE="2")
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it is built, which takes a minute


def with_zero(stage, **options):
    """Arguments that start DeepSpeed. `use_cpu` would turn it off, so accelerate is told of the CPU directly."""
    from accelerate import PartialState

    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")
        choose = PartialState._prepare_backend
        PartialState._prepare_backend = lambda state, cpu=False, *args, **kwargs: choose(state, True, *args, **kwargs)
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    small = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"), 50_000)
    config = {
        "zero_optimization": {"stage": stage, "overlap_comm": False, **small},
        "zero_allow_untested_optimizer": True,
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
    }
    return replay.sgd(deepspeed=config, use_cpu=False, **options)


def weights_of(trainer):
    import deepspeed

    assert isinstance(trainer.model_wrapped, deepspeed.DeepSpeedEngine)
    weights = list(trainer.model.parameters())
    with deepspeed.zero.GatheredParameters(weights):
        return [weight.detach().clone() for weight in weights]


def error_under_zero(stage, case, cls=transformers.Trainer, rows=None, **options):
    make, usual_rows, objective = CASES[case]

    def run():
        model, twin = make(), make()
        trainer = replay.train(model, with_zero(stage, **options), rows or usual_rows, cls)
        assert compatfix.status().warnings == ()
        assert compatfix.status()["watch"].state == compatfix.status()["gradient-accumulation"].state
        assert compatfix.status()["resume-weights"].state != "applied"
        return replay.largest_error(trainer, weights_of(trainer), twin, rows or usual_rows, objective)

    return ranks.on_two_ranks(run)


@pytest.mark.parametrize("stage", [0, 1, 2, pytest.param(3, marks=zero_3)])
@pytest.mark.parametrize(("case", "averaged"), [("llama", False), ("llama", True), ("classifier", True)])
def test_each_step_is_its_windows_mean(stage, case, averaged):
    compatfix.apply(strict=True)
    assert error_under_zero(stage, case, **averaging(averaged)) < 1e-3


@pytest.mark.parametrize("stage", [2, pytest.param(3, marks=zero_3)])
@pytest.mark.parametrize("fault", ["missing-gradient", "unchanged-weights"])
def test_the_watch_sees_batches_gradients_and_its_own_shard(stage, fault):
    class Undoes(transformers.TrainerCallback):
        def on_train_begin(self, *args, optimizer, **kwargs):
            innermost(optimizer).step = lambda: [
                hook() for hook in innermost(optimizer)._optimizer_step_pre_hooks.values()
            ]

    def run():
        model, rows = models.llama(), [{**row, "labels": row["labels"].roll(-1)} for row in data.tokens(24)]
        if fault == "missing-gradient":
            model.model.norm.register_forward_hook(lambda module, inputs, output: output.detach())
        callbacks = [Undoes()] * (fault == "unchanged-weights")
        transformers.Trainer(model, with_zero(stage), data.collate, rows, callbacks=callbacks).train()
        return [warning.partition(":")[0] for warning in compatfix.status().warnings]

    compatfix.apply()
    assert ranks.on_two_ranks(run) == ["labels-shifted", fault]


def test_without_the_fixes_a_step_is_wrong():
    assert max(error_under_zero(1, case) for case in CASES) > 0.5


@pytest.mark.parametrize("case", CASES)
def test_clipping_and_the_logged_norm(case):
    compatfix.apply(strict=True)
    assert error_under_zero(2, case, max_grad_norm=0.05) < 1e-3


def test_an_override_from_before_4_46():
    class Old(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False):
            return next_token(model, inputs)

    compatfix.apply(strict=True)
    assert error_under_zero(2, "llama", Old, data.tokens(24)) < 1e-3


@pytest.mark.on(transformers=("5.0.0",))  # from where its experts are saved under other names
@pytest.mark.parametrize("stage", [2, 3])
def test_a_mixture_of_experts_resumes_and_loads_its_best_weights(stage, tmp_path):
    rows, saving = data.tokens(32), {"output_dir": str(tmp_path), "save_strategy": "steps", "save_steps": 1}

    def run():
        first, second, third = (models.mixtral(num_local_experts=2) for _ in range(3))
        one_step = weights_of(replay.train(first, with_zero(stage, max_steps=1), rows))
        best = {"eval_strategy": "steps", "load_best_model_at_end": True, "greater_is_better": True}
        arguments = with_zero(stage, max_steps=2, metric_for_best_model="loss", **best, **saving)
        trainer = replay.train(second, arguments, rows, eval_dataset=rows)
        assert trainer.state.best_model_checkpoint.endswith("-1")
        loaded = weights_of(trainer)
        resumed = replay.train(third, with_zero(stage, max_steps=2), rows, resume=str(tmp_path / "checkpoint-1"))
        losses = [[entry["loss"] for entry in one.state.log_history if "loss" in entry] for one in (trainer, resumed)]
        return all(map(torch.equal, loaded, one_step)), losses[0] == pytest.approx(losses[1], rel=1e-5)

    compatfix.apply(strict=True)
    assert ranks.on_two_ranks(run) == (True, True)
