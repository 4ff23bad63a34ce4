"""Adapters and DPO's reference, across a resume and for the best model."""

import pytest
import torch

import compatfix
from compatfix.probes.kit import data, models, training

pytestmark = pytest.mark.on(peft=("0.13.0",), trl=("0.11.0",))
SAVING = {"save_strategy": "steps", "save_steps": 1, "max_steps": 3, "learning_rate": 0.05}
ADAPTERS = {
    "named": (["mine"], ["mine"]),
    "a frozen second": (["default", "other"], ["default"]),
    "the second is trained": (["default", "other"], ["other"]),
    "both are trained": (["default", "other"], ["default", "other"]),
}


def trained(case, resume=None, **options):
    import peft

    names, active = ADAPTERS[case]
    base = models.llama()
    torch.manual_seed(bool(resume))
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["v_proj"]), adapter_name=names[0])
    for name in names[1:]:
        model.add_adapter(name, peft.LoraConfig(target_modules=["v_proj"]))
    model.base_model.set_adapter(active)
    parts = {"eval_dataset": data.tokens(2)}
    trainer = training.trainer_for(model, data.tokens(2), parts=parts, label_names=["labels"], **SAVING, **options)
    trainer.train(resume)
    return trainer


def weights(trainer):
    return {name: one.tolist() for name, one in trainer.model.named_parameters() if "lora" in name}


@pytest.mark.parametrize("case", ADAPTERS)
def test_a_resumed_run_ends_like_an_unbroken_one(case):
    compatfix.apply()
    whole = trained(case)
    again = trained(case, f"{whole.args.output_dir}/checkpoint-1")
    assert weights(again) == weights(whole) and again.model.active_adapters == ADAPTERS[case][1]


@pytest.mark.parametrize("case", ADAPTERS)
def test_the_best_adapters_are_loaded(case):
    compatfix.apply()
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = trained(case, eval_strategy="steps", eval_steps=1, **best)
    kept = weights(trainer)
    assert trainer.state.best_model_checkpoint.endswith("-1")
    trainer._load_from_checkpoint(f"{trainer.args.output_dir}/checkpoint-3")
    assert weights(trainer) != kept
    trainer._load_from_checkpoint(trainer.state.best_model_checkpoint)
    assert weights(trainer) == kept


@pytest.mark.on(trl=("0.11.0", "0.29.0"))
def test_dpo_keeps_the_initial_model_as_its_reference_for_training_and_evaluation():
    from compatfix.probes.kit import preferences

    def losses(resume=None):
        trainer = preferences.without_reference(models.llama(), precompute_ref_log_probs=True, beta=1.0, **SAVING)
        trainer.eval_dataset, trainer.args.eval_strategy, trainer.args.eval_steps = trainer.train_dataset, "steps", 3
        trainer.train(resume)
        log = trainer.state.log_history
        return trainer.args.output_dir, [
            entry[name] for entry in log for name in ("loss", "eval_loss") if name in entry
        ]

    compatfix.apply()
    folder, whole = losses()
    assert losses(f"{folder}/checkpoint-1")[1] == whole and len(whole) == 4 and whole[-1] < 0.6
