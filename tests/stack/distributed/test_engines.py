"""DataParallel, tensor parallelism, FSDP's checkpoints and Liger, on stand-ins for GPUs."""

from functools import partial

import pytest
import torch
import transformers

import compatfix
from compatfix.probes.kit import data, models, ranks, training
from compatfix.probes.kit.training import next_token, same_position

from .. import replay
from .test_ranks import averaging

pytestmark = pytest.mark.on(transformers=("4.38.0",))
ROWS = data.tokens(24, ragged=True)
CASES = {
    "llama": (models.llama, ROWS, next_token),
    "masked": (partial(models.bert, "ForMaskedLM"), ROWS, same_position),
    "classifier": (partial(models.bert, "ForSequenceClassification"), data.classes(23), same_position),
}


def one_replica_after_another(wrapper, **inputs):
    """DataParallel's forward without devices: as there, only as many replicas run as the shortest split has parts."""
    split = [value.chunk(2) if torch.is_tensor(value) else (value, value) for value in inputs.values()]
    outputs = [wrapper.module(**dict(zip(inputs, values))) for values in zip(*split)]
    return {
        "loss": torch.stack([one.loss.squeeze() for one in outputs]),
        "logits": torch.cat([one.logits for one in outputs]),
    }


def error_under_data_parallel(case, cls=transformers.Trainer, rows=None):
    make, usual_rows, objective = CASES[case]
    torch.nn.DataParallel.forward = one_replica_after_another
    arguments = replay.sgd(max_grad_norm=0.5)
    arguments._n_gpu = 2
    trainer = replay.train(make(), arguments, rows or usual_rows, cls)
    assert isinstance(trainer.model_wrapped, torch.nn.DataParallel)
    return replay.largest_error(trainer, trainer.model.parameters(), make(), rows or usual_rows, objective)


@pytest.mark.parametrize("case", CASES)
def test_data_parallel(case):
    compatfix.apply(strict=True)
    assert error_under_data_parallel(case) < 1e-3
    assert "DataParallel" in compatfix.status().plan


@pytest.mark.on(transformers=("4.46.2",))
@pytest.mark.parametrize("averaged", [False, True])
@pytest.mark.parametrize("loss", ["smoothed", "a function", "of an 8-bit model", "of an 8-bit classifier"])
def test_several_gpus_with_a_loss_that_is_not_made_by_each(loss, averaged):
    def function(outputs, labels, num_items_in_batch):
        logits = outputs["logits"][:, :-1].flatten(0, 1)
        return torch.nn.functional.cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum") / num_items_in_batch

    def forward(wrapper, input_ids, **rest):
        return {"logits": torch.cat([wrapper.module(part).logits for part in input_ids.chunk(2)])}

    compatfix.apply(strict=True)
    make, rows, objective = CASES["classifier" if "classifier" in loss else "llama"]
    rows = data.tokens(24, ragged=True, prompt=1) if loss == "a function" else rows
    torch.nn.DataParallel.forward, smoothing, model = forward, 0.2 * (loss == "smoothed"), make()
    arguments = replay.sgd(label_smoothing_factor=smoothing, **averaging(averaged))
    arguments._n_gpu, model.is_loaded_in_8bit = 2, "8-bit" in loss
    trainer = replay.train(model, arguments, rows, **({"compute_loss_func": function} if loss == "a function" else {}))
    objective = partial(objective, label_smoothing=smoothing)
    assert replay.largest_error(trainer, model.parameters(), make(), rows, objective) < 1e-3
    assert ("DataParallel" in compatfix.status().plan) != model.is_loaded_in_8bit


def test_data_parallel_is_wrong_without_the_fixes():
    assert error_under_data_parallel("masked") > 0.01


def test_data_parallel_with_an_override_from_before_4_46():
    class Old(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False):
            return model(**inputs)["loss"] * 1

    compatfix.apply(strict=True)
    assert error_under_data_parallel("llama", Old, data.tokens(24)) < 1e-3


@pytest.mark.on(transformers=("5.27.1",))
@pytest.mark.parametrize("averaged", [False, True])
def test_tensor_parallel_ranks_count_their_shared_data_once(averaged, tmp_path):
    def run():
        import accelerate

        torch.distributed.init_process_group("gloo")
        accelerate.Accelerator.multi_device = True  # it would refuse to shard on CPUs
        config = transformers.distributed.DistributedConfig(tp_size=2)
        model = transformers.LlamaForCausalLM.from_pretrained(tmp_path, distributed_config=config)
        trainer = replay.train(model, replay.sgd(**averaging(averaged)), ROWS[:12])
        weights = [getattr(weight, "full_tensor", weight.detach)() for weight in model.parameters()]
        return replay.largest_error(trainer, weights, models.llama(), ROWS, next_token, same_data=True)

    models.llama().save_pretrained(tmp_path)
    assert averaged or ranks.on_two_ranks(run) > 0.5
    compatfix.apply(strict=True)
    assert ranks.on_two_ranks(run) < 1e-3


@pytest.mark.on(transformers=("4.57.0",))
@pytest.mark.parametrize("saved_as", ["FULL_STATE_DICT", "SHARDED_STATE_DICT"])
@pytest.mark.parametrize("make", [partial(models.mixtral, num_local_experts=2), models.llava], ids=["mixtral", "llava"])
def test_fsdp_resumes_and_loads_the_best_weights_of_models_that_are_saved_under_other_names(make, saved_as, tmp_path):
    rows = data.tokens(32)

    def trained(resume=None, **options):
        model = make()
        for name, weight in model.named_parameters():
            weight.requires_grad_("vision" not in name and "projector" not in name)
        arguments = replay.sgd(optim="adamw_torch", **options)  # torch cannot load an optimizer without state
        ranks.as_if_on_gpus(FSDP_VERSION="2", FSDP_RESHARD_AFTER_FORWARD="true", FSDP_STATE_DICT_TYPE=saved_as)
        trainer = replay.train(model, arguments, rows, resume=resume, eval_dataset=rows)
        return torch.cat([one.full_tensor().flatten() for one in trainer.model.state_dict().values()]).tolist()

    def weights(resume=None, **options):
        return torch.tensor(ranks.on_two_ranks(partial(trained, resume, **options)))

    compatfix.apply(strict=True)
    best = {"eval_strategy": "steps", "load_best_model_at_end": True, "metric_for_best_model": "loss"}
    saving = {"output_dir": str(tmp_path), "save_strategy": "steps", "save_steps": 1}
    assert torch.equal(weights(max_steps=2, greater_is_better=True, **best, **saving), weights(max_steps=1))
    assert torch.equal(weights(str(tmp_path / "checkpoint-1"), max_steps=2), weights(max_steps=2))


@pytest.mark.on(accelerate=("1.7.0",))
@pytest.mark.parametrize(
    ("version", "unused"),
    [
        ("1", False),
        ("1", True),
        ("2", False),
        pytest.param("2", True, marks=pytest.mark.on(accelerate=(None, "1.13.0"))),
    ],
)
def test_fsdp_restores_a_sharded_optimizer(version, unused, tmp_path):
    from compatfix.probes.checkpoints.resume_sharded_optimizer import lost

    compatfix.apply(strict=True)
    assert ranks.on_two_ranks(partial(lost, version, str(tmp_path), unused)) is None


def with_liger(model):
    """Liger's own patching and forward. Only its Triton kernel is replaced, by plain PyTorch."""
    from liger_kernel import transformers as liger
    from liger_kernel.transformers import functional

    def kernel(hidden, weight, target, reduction="mean", **options):
        return torch.nn.functional.cross_entropy(hidden @ weight.T, target, reduction=reduction)

    functional.liger_fused_linear_cross_entropy = kernel
    liger._apply_liger_kernel_to_instance(model=model, rope=False, rms_norm=False, swiglu=False)
    assert "liger" in model.forward.__module__
    return model


@pytest.mark.on(liger_kernel=())
def test_ligers_fused_loss_is_a_librarys():
    def error():
        trainer = replay.train(with_liger(models.llama()), replay.sgd(), ROWS[:12])
        return replay.largest_error(trainer, trainer.model.parameters(), models.llama(), ROWS, next_token)

    assert error() > 0.05
    compatfix.apply(strict=True)
    assert error() < 1e-3


@pytest.mark.on(liger_kernel=())
def test_a_routers_loss_under_liger():
    compatfix.apply(strict=True)
    make = partial(models.mixtral, output_router_logits=True, router_aux_loss_coef=1.0)
    rows, twin = data.tokens(8), make()
    (step,) = training.record(with_liger(make()), rows, gradient_accumulation_steps=4, max_steps=1)
    loss = sum(twin(**data.collate([rows[number] for number in batch])).loss for batch in step.batches) / 4
    assert training.deviation(step, twin, loss) is None
