"""A script that names no dtype trains in float32, whatever its checkpoint is stored in."""

import copy
import math
import pickle

import psutil
import pytest
import torch
import transformers
from accelerate import Accelerator

import compatfix
from compatfix.probes.kit import data, folders, models, ranks, training

pytestmark = pytest.mark.on(transformers=("5.0.0",))
with_peft = pytest.mark.on(peft=("0.18.0",))
ROWS, load = data.tokens(8), transformers.AutoModelForCausalLM.from_pretrained
ADAM = {"max_steps": 3, "learning_rate": 2e-5, "optim": "adamw_torch"}


def stored(dtype=torch.bfloat16):
    compatfix.apply()
    return folders.saved(models.llama().to(dtype))


def trained(model, resume=None, **options):
    trainer = training.trainer_for(model, ROWS, **{**ADAM, **options})
    trainer.train(resume)
    return trainer


def dtypes(model):
    return {one.dtype for one in model.parameters()}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("frozen", [False, True], ids=["all", "frozen-embeddings"])
def test_the_run_is_that_in_float32(dtype, frozen, said):
    folder = stored(dtype)
    both = load(folder), load(folder, dtype=torch.float32)
    for model in both:
        model.get_input_embeddings().requires_grad_(not frozen)
        trained(model)
    assert not folders.changed(*both) and len(said('dtype="auto"')) == 1 and not said("unchanged-weights")
    assert load(folders.saved(both[0])).dtype == torch.float32 and b"compatfix" not in pickle.dumps(both[0])
    assert both[0].bfloat16()(inputs_embeds=torch.ones(1, 2, 16).bfloat16()).logits.dtype == torch.bfloat16


CHOSEN = {
    "named": lambda folder: load(folder, dtype=torch.bfloat16),
    "auto": lambda folder: load(folder, torch_dtype="auto"),
    "in the config": lambda folder: load(
        folder, config=transformers.AutoConfig.from_pretrained(folder, dtype="bfloat16")
    ),
    "cast": lambda folder: load(folder).to(torch.bfloat16),
    "cast with a parent": lambda folder: torch.nn.Sequential(load(folder)).bfloat16()[0],
}


@pytest.mark.parametrize("how", CHOSEN)
def test_a_dtype_that_the_user_chose_stays(how):
    assert dtypes(trained(CHOSEN[how](stored())).model) == {torch.bfloat16}


def test_a_move_a_copy_and_a_loaded_config_choose_no_dtype():
    folder = stored()
    model = copy.deepcopy(load(folder, config=transformers.AutoConfig.from_pretrained(folder)).to("cpu"))
    assert dtypes(trained(model).model) == {torch.float32}


def test_evaluating_and_checking_leave_the_model_as_it_is():
    trainer = training.trainer_for(load(stored()), ROWS, **ADAM)
    trainer.evaluate(ROWS)
    verdict = compatfix.check(trainer)
    assert verdict.ok and not verdict.warnings and dtypes(trainer.model) == {torch.bfloat16}


def test_a_resume_is_exact():
    folder = stored()
    whole = trained(load(folder), save_strategy="steps", save_steps=2)
    assert not folders.changed(whole.model, trained(load(folder), f"{whole.args.output_dir}/checkpoint-2").model)


def test_a_frozen_model_beside_the_trained_one_stays_and_feeds_it():
    class Stacked(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lower, self.upper = transformers.AutoModel.from_pretrained(folder).requires_grad_(False), load(folder)

        def forward(self, input_ids, labels):
            return self.upper(inputs_embeds=self.lower(input_ids).last_hidden_state, labels=labels)

    folder = stored()
    model = trained(Stacked()).model
    assert (dtypes(model.lower), dtypes(model.upper)) == ({torch.bfloat16}, {torch.float32})


@pytest.mark.parametrize("order", ["together", "apart", "two ranks"])
def test_a_loop_of_ones_own_trains_in_float32(order):
    def loop(**options):
        accelerator, model, teacher = Accelerator(cpu=True), load(folder, **options), load(folder)
        optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
        parts = (model, teacher, optimizer)
        model, teacher, optimizer = map(accelerator.prepare, parts) if order == "apart" else accelerator.prepare(*parts)
        accelerator.backward(model(**data.collate(ROWS)).loss)
        optimizer.step()
        assert dtypes(teacher) == {torch.bfloat16}
        return model

    def same():
        return not folders.changed(loop(), loop(dtype=torch.float32))

    folder = stored()
    assert ranks.on_two_ranks(same) if order == "two ranks" else same()


def test_without_room_bfloat16_stays_and_float16_is_refused(said, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda found=psutil.virtual_memory(): found._replace(available=1000))  # noqa: B008
    assert dtypes(trained(load(stored())).model) == {torch.bfloat16}
    assert said("does not fit") and said("unchanged-weights")
    with pytest.raises(compatfix.HalfPrecisionError, match="NaN"):
        trained(load(stored(torch.float16)))


@with_peft
@pytest.mark.parametrize("own", [False, True], ids=["PeftModel", "add_adapter"])
def test_an_adapter_and_its_head_are_float32_on_a_base_that_stays(own):
    import peft

    model, config = load(stored(torch.float16)), peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["norm"])
    model = model.add_adapter(config) or model if own else peft.get_peft_model(model, config)
    trained(model)
    assert {(one.requires_grad, one.dtype) for one in model.parameters()} == {
        (True, torch.float32),
        (False, torch.float16),
    }
    later = copy.deepcopy(model) if own else copy.deepcopy(model).merge_and_unload()
    for one in (later, copy.deepcopy(later).float(), copy.deepcopy(later).bfloat16()):
        assert one(**data.collate(ROWS)).loss.isfinite()


@with_peft
def test_an_adapter_with_other_trained_layers_merges_into_a_model_of_one_dtype():
    import peft

    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"])
    model = peft.get_peft_model(load(stored()), config)
    model.get_base_model().model.norm.requires_grad_()
    trained(model)
    assert all((one.dtype == torch.float32) == one.requires_grad for one in model.parameters())
    merged = pickle.loads(pickle.dumps(model.merge_and_unload()))
    merged.resize_token_embeddings(data.WORDS + 8, mean_resizing=False)
    assert dtypes(merged) == {torch.bfloat16} and merged(**data.collate(ROWS)).logits.isfinite().all()


@pytest.mark.on(trl=("1.0.0",))
@pytest.mark.parametrize("reference", ["given", "loaded by TRL", "precomputed", "of a named dtype"])
def test_a_policy_agrees_with_its_reference_at_the_start(reference, tmp_path):
    import datasets
    import trl

    from compatfix.probes.kit import preferences

    compatfix.apply(strict=True)
    folder = folders.saved(models.llama(initializer_range=0.5).bfloat16())
    pairs = datasets.Dataset.from_dict({"prompt": ["t4 "] * 2, "chosen": ["t5 t6 t7"] * 2, "rejected": ["t8 t9"] * 2})
    options = {"max_steps": 1, "bf16": False, "use_cpu": True, "precompute_ref_log_probs": reference == "precomputed"}
    given = {"given": load(folder), "of a named dtype": load(folder, dtype=torch.bfloat16)}.get(reference)
    arguments = trl.DPOConfig(tmp_path, report_to=[], **options)
    trainer = trl.DPOTrainer(
        load(folder), given, arguments, train_dataset=pairs, processing_class=preferences.tokenizer()
    )
    loss = trainer.train().training_loss
    assert dtypes(trainer.model) == {torch.float32}
    if reference == "of a named dtype":
        assert dtypes(given) == {torch.bfloat16}
    else:
        assert loss == pytest.approx(math.log(2), abs=1e-6)


def test_a_copy_for_averaging_and_a_head_in_the_models_dtype_follow_it():
    accelerator, model = Accelerator(cpu=True), transformers.AutoModel.from_pretrained(stored())
    average, head = copy.deepcopy(model), torch.nn.Linear(16, 2).to(model.dtype)
    optimizer = torch.optim.AdamW([*model.parameters(), *head.parameters()])
    model, head, optimizer = accelerator.prepare(model, head, optimizer)
    accelerator.backward(head(model(data.collate(ROWS)["input_ids"]).last_hidden_state).sum())
    assert dtypes(model) == dtypes(head) == dtypes(average) == {torch.float32}


def test_a_teacher_keeps_its_weights_and_gives_float32_during_the_run():
    class Distilling(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return (model(**inputs).logits @ teacher(**inputs).logits.mT).mean()

    folder = stored()
    teacher = load(folder).requires_grad_(False)
    plain = training.trainer_for(load(folder), ROWS, **ADAM)
    Distilling(plain.model, plain.args, plain.data_collator, ROWS).train()
    assert dtypes(teacher) == {teacher(**data.collate(ROWS)).logits.dtype} == {torch.bfloat16}


def test_an_encoder_takes_inputs_that_were_made_in_the_former_dtype():
    compatfix.apply()
    config = transformers.T5Config(vocab_size=data.WORDS, d_model=16, d_kv=8, d_ff=8, num_layers=1, num_heads=2)
    config.decoder_start_token_id = 0
    folder = folders.saved(transformers.T5ForConditionalGeneration(config).bfloat16())
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    inputs = torch.ones(1, 2, 16, dtype=model.dtype)
    trained(model)
    assert model.get_encoder()(inputs_embeds=inputs).last_hidden_state.dtype == torch.float32
