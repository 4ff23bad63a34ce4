"""Stop, resume, finish, and end with the weights of an unbroken run."""

import json
import os
import pickle
import tempfile
from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

import compatfix
from compatfix.probes.kit import data, folders, models, scoring, training

pytestmark = pytest.mark.on(transformers=("4.38.0",))
converts = pytest.mark.on(transformers=("4.52.4",))
TEXT = data.tokens(20, ragged=True)
PICTURES = [{"pixel_values": torch.randn(3, 8, 8), "labels": row["labels"]} for row in data.classes(20)]
SAVING = {"save_strategy": "steps", "save_steps": 1, "learning_rate": 0.01}
CASES = {
    "tied, with dropout": (partial(models.llama, tie_word_embeddings=True, attention_dropout=0.3), TEXT),
    "mixtral": (partial(models.mixtral, num_local_experts=12), TEXT),
    "vit": (models.vit, PICTURES),
    "llava": (models.llava, TEXT),
}
FAMILIES = [pytest.param(name, marks=converts) if name == "llava" else name for name in CASES]


def same_weights(one, other):
    return all(torch.equal(*pair) for pair in zip(one.state_dict().values(), other.state_dict().values()))


def in_shards(model):
    model.save_pretrained = partial(model.save_pretrained, max_shard_size=2000)
    return model


def trained(model, rows, resume=None, **options):
    trainer = training.trainer_for(model, rows, **{**SAVING, **options})
    trainer.train(resume_from_checkpoint=resume)
    return trainer


@pytest.mark.parametrize("case", FAMILIES)
@pytest.mark.parametrize("sharded", [False, True], ids=["one file", "shards"])
def test_a_resumed_run_ends_like_an_unbroken_one(case, sharded):
    compatfix.apply()
    make, rows = CASES[case]
    whole = trained(in_shards(make()) if sharded else make(), rows[:8], max_steps=7)
    checkpoint = f"{whole.args.output_dir}/checkpoint-6"
    assert same_weights(trained(make(), rows[:8], checkpoint, max_steps=7).model, whole.model)
    compatfix.revert()
    assert same_weights(type(whole.model).from_pretrained(f"{whole.args.output_dir}/checkpoint-7"), whole.model)


def test_from_every_checkpoint_of_epochs_with_a_short_last_window():
    compatfix.apply()
    options = {"gradient_accumulation_steps": 4, "max_steps": 8}
    whole = trained(models.llama(), TEXT, **options)
    for stop in range(1, 8):
        resumed = trained(models.llama(), TEXT, f"{whole.args.output_dir}/checkpoint-{stop}", **options)
        assert same_weights(resumed.model, whole.model), stop
        assert type(resumed.state.global_step) is int


@pytest.mark.on(transformers=(None, "4.52.0"))
def test_a_resume_on_other_data_warns(said):
    compatfix.apply()
    first = trained(models.llama(), TEXT, gradient_accumulation_steps=4, max_steps=2)
    trained(
        models.llama(), TEXT[:14], f"{first.args.output_dir}/checkpoint-2", gradient_accumulation_steps=4, max_steps=3
    )
    assert said("may miss the batch")


@pytest.mark.parametrize("case", FAMILIES)
def test_the_best_model_is_loaded_at_the_end(case):
    compatfix.apply()
    make, rows = CASES[case]
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    options = {"evaluation_strategy": "steps", "eval_steps": 1, "parts": {"eval_dataset": rows[:2]}, **best}
    trainer = trained(make(), rows[:2], max_steps=3, **options)
    assert trainer.state.best_model_checkpoint.endswith("-1")
    assert same_weights(trainer.model, type(trainer.model).from_pretrained(trainer.state.best_model_checkpoint))


@converts
@pytest.mark.parametrize("case", FAMILIES)
def test_a_checkpoint_written_without_compatfix_resumes_into_a_pretrained_model(case):
    make, rows = CASES[case]
    folder = tempfile.mkdtemp()
    make().save_pretrained(folder)
    load = partial(type(make()).from_pretrained, folder)
    whole = trained(load(), rows, max_steps=2)
    compatfix.apply(only=["resume-weights"])
    assert same_weights(trained(load(), rows, f"{whole.args.output_dir}/checkpoint-1", max_steps=2).model, whole.model)


def with_norm_as(name, value=None):
    checkpoint = f"{trained(models.llama(), TEXT, max_steps=1, save_only_model=True).args.output_dir}/checkpoint-1"
    tensors = {key: one.clone() for key, one in safetensors.torch.load_file(f"{checkpoint}/model.safetensors").items()}
    norm = tensors.pop("model.norm.weight")
    safetensors.torch.save_file({**tensors, name: norm if value is None else value}, f"{checkpoint}/model.safetensors")
    return checkpoint


@converts
def test_a_saved_tensor_that_finds_no_place_stops_the_run():
    compatfix.apply()
    checkpoint = with_norm_as("model.last_norm.weight")
    with pytest.raises(compatfix.NotRestoredError, match=r"model\.norm\.weight.*model\.last_norm\.weight"):
        trained(models.llama(), TEXT, checkpoint, max_steps=2)
    frozen = models.llama()
    frozen.model.norm.requires_grad_(False)
    assert trained(frozen, TEXT, checkpoint, max_steps=2).state.global_step == 2


@converts
def test_a_tensor_that_was_never_saved_is_named_and_the_run_goes_on(said):
    compatfix.apply()
    checkpoint = with_norm_as("model.position_ids", torch.arange(4))
    assert trained(models.llama(), TEXT, checkpoint, max_steps=2).state.global_step == 2
    assert "model.norm.weight" in said("never saved")[0]


def acted(fix_id, trainer):
    trainer.save_model()
    return fix_id in json.loads(Path(trainer.args.output_dir, "compatfix.json").read_text())["mended"]


@pytest.mark.on(transformers=("5.27.1",))
@pytest.mark.parametrize("mended_in", ["nothing", "saving", "loading"])
@pytest.mark.parametrize("renamed_too", [True, False])
def test_a_release_that_converts_by_itself_is_not_converted_twice(mended_in, renamed_too):
    from transformers.conversion_mapping import register_checkpoint_conversion_mapping
    from transformers.core_model_loading import Transpose, WeightConverter, WeightRenaming

    rules = [WeightConverter("o_proj.weight", "o_proj.weight", [Transpose()])]
    rules += [WeightRenaming("mlp.w_up", "mlp.up_proj")] * (renamed_too or mended_in == "saving")
    register_checkpoint_conversion_mapping("llama", rules, overwrite=True)
    model, fresh, folder = models.llama(), models.llama(), tempfile.mkdtemp()
    for weight in model.parameters():
        torch.nn.init.normal_(weight)
    model.save_pretrained(folder, save_original_format=mended_in != "saving")

    def converting(trainer, checkpoint):
        weights = type(model).from_pretrained(checkpoint).state_dict()
        trainer._issue_warnings_after_load(trainer.model.load_state_dict(weights, False))

    if mended_in == "loading":
        transformers.Trainer._load_from_checkpoint = converting
    training.trainer_for(fresh, None)._load_from_checkpoint(folder)
    assert same_weights(fresh, model) == (mended_in != "nothing")
    compatfix.apply()
    trainer = training.trainer_for(models.llama(), None)
    trainer._load_from_checkpoint(folder)
    assert same_weights(trainer.model, model) and acted("resume-weights", trainer) == (mended_in == "nothing")


@converts
def test_a_checkpoint_that_is_partial_on_purpose_is_only_warned_of(said):
    class HeadOnly(transformers.Trainer):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, {"lm_head.weight": self.model.lm_head.weight})

    compatfix.apply()
    checkpoint = f"{trained(models.llama(), TEXT, cls=HeadOnly, max_steps=1).args.output_dir}/checkpoint-1"
    assert trained(models.llama(), TEXT, checkpoint, cls=HeadOnly, max_steps=2).state.global_step == 2
    assert said("you override HeadOnly._save")


class Harmless:
    pass


@pytest.mark.on(torch=("2.6.0",))
def test_only_numpys_types_are_allowed_and_only_during_the_load():
    compatfix.apply()
    checkpoint = f"{trained(models.llama(), TEXT, max_steps=1).args.output_dir}/checkpoint-1"
    allowed = set(torch.serialization.get_safe_globals())
    trained(models.llama(), TEXT, checkpoint, max_steps=2)
    assert set(torch.serialization.get_safe_globals()) == allowed
    torch.save({"python": Harmless()}, f"{checkpoint}/rng_state.pth")
    with pytest.raises(pickle.UnpicklingError):
        trained(models.llama(), TEXT, checkpoint, max_steps=2)


@converts
def test_llavas_smoothed_loss_scores_the_next_token():
    compatfix.apply()
    objective = partial(training.next_token, label_smoothing=0.1)
    options = {"label_smoothing_factor": 0.1, "gradient_accumulation_steps": 4}
    assert training.against_one_batch(models.llava(), TEXT, objective, **options) is None


@pytest.mark.on(transformers=("4.48.3",))
def test_a_model_that_shifted_twice_is_counted_right_as_well():
    compatfix.apply()
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "vocab_size": data.WORDS}
    model = models.build("GitForCausalLM", transformers.GitConfig(vision_config=models.IMAGE, **models.LAYERS, **still))
    rows = [
        {**row, "pixel_values": one["pixel_values"], "attention_mask": row["input_ids"] > 0}
        for row, one in zip(TEXT, PICTURES)
    ]

    def objective(model, batch):
        logits = model(**batch).logits[:, -data.WIDTH : -1]
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"][:, 1:].flatten())

    assert training.against_one_batch(model, rows, objective, gradient_accumulation_steps=4) is None


@converts
def test_a_saved_key_that_the_model_has_is_not_moved_into_the_backbone():
    class Normed(transformers.LlamaPreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.model, self.norm = transformers.LlamaModel(config), torch.nn.LayerNorm(config.hidden_size)
            self.post_init()

    compatfix.apply()
    model, fresh = (Normed(transformers.LlamaConfig(**models.TEXT)) for _ in range(2))
    for weight in model.parameters():
        torch.nn.init.normal_(weight)
    training.trainer_for(fresh, None)._load_from_checkpoint(folders.saved(model))
    assert same_weights(fresh, model)


@pytest.mark.on(transformers=("5.27.1",))
def test_a_model_with_layer_types_of_its_own_resumes_but_a_broken_config_still_raises():
    compatfix.apply()
    folder = folders.saved(models.llama())
    transformers.DeepseekV4Config().save_pretrained(folder)
    trainer = training.trainer_for(models.llama(), None)
    trainer._load_from_checkpoint(folder)
    with pytest.raises(Exception, match="layer_types"):
        transformers.PreTrainedConfig.from_json_file(f"{folder}/config.json")
    Path(folder, "config.json").write_text("{")
    with pytest.raises(ValueError):
        trainer._load_from_checkpoint(folder)


def step_kept(trainer, resume=None):
    trainer.train(resume)
    return round(-trainer.model.weight.item())


SCORES = [0.5, 0.3, 0.9, 0.6, 0.1, 0.4, 0.2, 0.2]


@pytest.mark.parametrize(("greater", "step"), [(True, 4), (False, 8)])
def test_the_best_saved_checkpoint_outlives_rotation_and_is_loaded(greater, step):
    compatfix.apply()
    assert step_kept(scoring.with_scores(SCORES, save_steps=2, save_total_limit=1, greater_is_better=greater)) == step


@pytest.mark.parametrize("stop", [2, 4, 6])
def test_the_best_saved_checkpoint_is_found_across_a_resume(stop):
    compatfix.apply()
    first = scoring.with_scores(SCORES, save_steps=2)
    first.train()
    again = scoring.with_scores(SCORES, save_steps=2, output_dir=first.args.output_dir)
    assert step_kept(again, f"{first.args.output_dir}/checkpoint-{stop}") == 4


@pytest.mark.on(transformers=("4.48.0",))
def test_the_strategy_best_loads_its_checkpoint():
    compatfix.apply()
    assert step_kept(scoring.with_scores(SCORES, save_strategy="best")) == 3


def test_a_callback_that_saves_each_best_and_early_stopping_work_as_before():
    class SavingBest(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **kwargs):
            control.should_save |= metrics["eval_score"] > (state.best_metric or 0)

    def outcome():
        trainer = scoring.with_scores(SCORES, save_steps=2)
        trainer.add_callback(SavingBest)
        trainer.add_callback(transformers.EarlyStoppingCallback(2))
        return (
            step_kept(trainer),
            trainer.state.global_step,
            set(os.listdir(trainer.args.output_dir)) - {"compatfix.json"},
        )

    stock = outcome()
    compatfix.apply()
    assert outcome() == stock and stock[0] == 3


@pytest.mark.on(transformers=("4.47.0",))
@pytest.mark.parametrize(
    ("scores", "changed"), [([0.9, 0.5, 0.3, 0.2], True), ([0.9, 0.5, 0.3, 0.6], False), ([0.9, 0.5, 0.3, 1.0], False)]
)
def test_the_best_checkpoint_counts_as_mended_only_if_other_weights_are_kept(scores, changed):
    stock = step_kept(scoring.with_scores(scores, save_steps=2))
    compatfix.apply()
    trainer = scoring.with_scores(scores, save_steps=2)
    assert (step_kept(trainer) != stock, acted("best-checkpoint", trainer)) == (changed, changed)


@pytest.mark.on(transformers=("5.27.1",))
def test_a_release_that_saves_each_best_step_keeps_it():
    determine = transformers.Trainer._determine_best_metric

    def saving_the_best(self, metrics, trial):
        is_best = determine(self, metrics, trial)
        self.control.should_save |= is_best
        return is_best

    transformers.Trainer._determine_best_metric = type(determine)(
        saving_the_best.__code__, vars(transformers.trainer), closure=saving_the_best.__closure__
    )
    compatfix.apply()
    trainer = scoring.with_scores(SCORES, save_steps=2)
    assert step_kept(trainer) == 3 and not acted("best-checkpoint", trainer)
