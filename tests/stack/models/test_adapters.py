"""PEFT's models, and the masks and references of TRL's trainers."""

import pytest
import torch

import compatfix
from compatfix.cli import diff
from compatfix.probes.kit import data, folders, models, training

pytestmark = pytest.mark.on(peft=("0.13.0",), trl=("0.11.0",))


def test_a_trained_head_survives_merging_and_saving():
    import peft

    compatfix.apply()
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], modules_to_save=["lm_head"])
    model = peft.get_peft_model(models.llama(tie_word_embeddings=True), adapter)
    training.trainer_for(model, data.tokens(4), max_steps=2, learning_rate=0.1).train()
    merged = model.merge_and_unload()
    folder = folders.saved(merged)
    compatfix.revert()
    assert not folders.changed(merged, type(merged).from_pretrained(folder))


def test_an_adapter_without_a_task_gets_metrics_and_given_label_names_win():
    import peft

    compatfix.apply()
    model = peft.get_peft_model(
        models.bert("ForQuestionAnswering", num_labels=2), peft.LoraConfig(target_modules=["query"])
    )
    spans = {"start_positions": torch.tensor(1), "end_positions": torch.tensor(2)}
    rows = [{"input_ids": row["input_ids"], **spans} for row in data.tokens(2)]
    trainer = training.trainer_for(model, None, parts={"compute_metrics": lambda result: {"rows": 2}})
    assert {"eval_loss", "eval_rows"} <= set(trainer.evaluate(rows))
    assert training.trainer_for(model, None, label_names=[]).label_names == []


def test_diff_takes_another_target_for_no_renamed_tensor(tmp_path):
    import peft

    compatfix.apply()
    for target in ("k_proj", "v_proj"):
        model = peft.get_peft_model(models.llama(), peft.LoraConfig(target_modules=[target]))
        trainer = training.trainer_for(model, data.tokens(4), max_steps=1)
        trainer.train()
        trainer.save_model(str(tmp_path / target))
    answer = diff.compare(tmp_path / "k_proj", tmp_path / "v_proj")
    assert (answer.found.stage, answer.causes[0].restore) == ("weights", "target_modules=['k_proj']")


def packed_labels(rows, **options):
    import datasets
    import trl

    from compatfix.probes.kit import preferences

    tokenizer = preferences.tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}{% else %}"
        "{% generation %}{{ m.content }}{% endgeneration %}{% endif %}{% endfor %}"
    )
    arguments = training.arguments(cls=trl.SFTConfig, packing=True, max_length=12, bf16=False, **options)
    table = datasets.Dataset.from_list(rows)
    trainer = trl.SFTTrainer(models.llama(), arguments, train_dataset=table, processing_class=tokenizer)
    return [label for batch in trainer.get_train_dataloader() for label in batch["labels"].flatten().tolist()]


@pytest.mark.on(trl=("0.19.0",))
@pytest.mark.parametrize("strategy", [{}, {"packing_strategy": "wrapped"}], ids=["default", "wrapped"])
def test_packed_conversations_train_only_the_assistant(strategy):
    compatfix.apply()
    turns = [{"role": "user", "content": "t4 t4 "}, {"role": "assistant", "content": "t5 t6"}]
    labels = packed_labels([{"messages": turns}] * 6, assistant_only_loss=True, **strategy)
    assert (labels.count(4), labels.count(5), labels.count(6)) == (0, 6, 6)


@pytest.mark.on(trl=("0.17.0",))
def test_packing_without_a_mask_is_as_before():
    rows = [{"prompt": "t4 t4", "completion": " t5 t6"}] * 6
    stock = packed_labels(rows, completion_only_loss=False)
    compatfix.apply()
    assert packed_labels(rows, completion_only_loss=False) == stock and 4 in stock


@pytest.mark.on(trl=("0.12.0", "0.13.0"))
@pytest.mark.parametrize("remove_unused_columns", [False, True])
def test_a_precomputed_reference_trains_as_a_reference_model_does(remove_unused_columns):
    from compatfix.probes.kit import preferences

    compatfix.apply()
    options = {"max_steps": 3, "learning_rate": 0.05, "remove_unused_columns": remove_unused_columns}
    trainers = (preferences.without_reference(models.llama(), precompute_ref_log_probs=on, **options) for on in (0, 1))
    live, precomputed = (trainer.train().training_loss for trainer in trainers)
    assert precomputed == pytest.approx(live, rel=1e-4)


@pytest.mark.on(trl=("0.12.0", "0.16.0"))
@pytest.mark.parametrize("packing", [False, True])
def test_a_text_gets_one_eos_unless_it_was_cut(packing):
    import datasets
    import trl

    from compatfix.probes.kit import preferences

    compatfix.apply(strict=True)
    texts = ["t4 t5", "t4 t5 </s>", "t4 t5 t6 t7 t8"] if not packing else ["t4 t5 t6"] * 2
    table = datasets.Dataset.from_dict({"text": texts})
    arguments = training.arguments(cls=trl.SFTConfig, max_seq_length=4, packing=packing, remove_unused_columns=True)
    trainer = trl.SFTTrainer(models.llama(), arguments, train_dataset=table, processing_class=preferences.tokenizer())
    wanted = [[4, 5, 6, 2]] * 2 if packing else [[4, 5, 2], [4, 5, 2], [4, 5, 6, 7]]
    assert trainer.train_dataset["input_ids"] == wanted
