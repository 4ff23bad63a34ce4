"""Which tokens are scored, and what each may attend to."""

import pytest
import torch
import transformers

import compatfix
from compatfix.probes.kit import data, folders, models, training

pytestmark = pytest.mark.on(transformers=("4.38.0",))
NO, EOS = -100, 2


def collator(side="right", pad="</s>", cls=None, **options):
    core = folders.byte_level_tokenizer()[0]
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", pad_token=pad)
    words.padding_side = side
    return (cls or transformers.DataCollatorForLanguageModeling)(words, mlm=False, **options)


@pytest.mark.parametrize("kind", ["pt", "np"])
def test_a_rows_own_eos_is_scored_and_padding_is_not(kind):
    cases = [
        ("right", [[5, EOS], [5, 6], [5, EOS, 6, EOS]], [[5, EOS, NO, NO], [5, 6, NO, NO], [5, EOS, 6, EOS]]),
        ("left", [[5, EOS], [EOS, 6, 7, 8]], [[NO, NO, 5, EOS], [NO, 6, 7, 8]]),
        ("right", [[5, EOS, EOS, EOS], [EOS, EOS, 5, EOS]], [[5, EOS, NO, NO], [NO, NO, 5, EOS]]),
    ]
    compatfix.apply(strict=True)
    for side, rows, wanted in cases:
        collate = collator(side, return_tensors=kind)
        unmasked = [{"input_ids": row} for row in rows]
        all_ones = [{"input_ids": row, "attention_mask": [1] * len(row)} for row in rows]
        assert [collate(one)["labels"].tolist() for one in (rows, unmasked, all_ones)] == [wanted] * 3
    masked = [{"input_ids": [5, EOS, EOS], "attention_mask": [1, end, 0]} for end in (0, 1)]
    assert collate(masked)["labels"].tolist() == [[5, NO, NO], [5, EOS, NO]]


@pytest.mark.parametrize("side", ["left", "right"])
def test_what_a_rows_labels_mask_stays_masked_in_rows_of_several_lengths(side):
    compatfix.apply(strict=True)
    rows = [{"input_ids": [5, EOS, 7, EOS], "labels": [NO, NO, 7, EOS]}, {"input_ids": [5, 6], "labels": [NO, 6]}]
    short = [NO, NO, NO, 6] if side == "left" else [NO, 6, NO, NO]
    assert collator(side)(rows)["labels"].tolist() == [[NO, NO, 7, EOS], short]


@pytest.mark.parametrize("kind", ["pt", "np"])
def test_a_batch_without_labels_gets_none(kind, said):
    compatfix.apply(strict=True)
    collate = collator(pad="<s>", return_tensors=kind)
    empty, first_only, labelled = (
        {"input_ids": [5, 6, 7], "labels": one} for one in ([NO] * 3, [5, NO, NO], [NO, 6, 7])
    )
    assert collate([empty, labelled])["labels"].tolist() == [[NO] * 3, [NO, 6, 7]] and not said("no gradient")
    assert collate([empty, first_only])["labels"].tolist() == [[NO] * 3, [5, NO, NO]] and said("no gradient")


@pytest.mark.parametrize("workers", [0, 1])
def test_an_example_without_labels_brings_no_nan_to_training_or_evaluation(workers):
    compatfix.apply(strict=True)
    rows = [{name: one.tolist() for name, one in row.items()} for row in data.tokens(2, prompt=4)]
    rows[0]["labels"] = [NO] * data.WIDTH
    options = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1, "logging_nan_inf_filter": False}
    options["dataloader_num_workers"] = workers
    trainer = training.trainer_for(models.llama(), rows, parts={"data_collator": collator()}, max_steps=2, **options)
    assert torch.tensor([trainer.train().training_loss, trainer.evaluate(rows)["eval_loss"]]).isfinite().all()


def test_a_batch_without_labels_has_no_gradient_in_a_plain_loop():
    compatfix.apply(strict=True)
    model = models.llama()
    loss = model(**collator()([{"input_ids": [5, 6, 7], "labels": [NO] * 3}])).loss
    loss.backward()
    assert loss == 0 and not any(weight.grad.any() for weight in model.parameters())


def test_labels_that_counted_on_the_collator_are_as_before():
    class Searching(transformers.DataCollatorForLanguageModeling):
        def torch_call(self, examples):
            batch = super().torch_call(examples)
            batch["labels"][0, : batch["labels"][0].tolist().index(6) + 1] = NO
            return batch

    def labels():
        cases = [(None, [5, 6, 7, 1]), (None, [6, 7, 1, NO]), (None, 1), (Searching, [NO, NO, 7, NO])]
        batches = (collator(pad="<s>", cls=cls)([{"input_ids": [5, 6, 7, 1], "labels": one}]) for cls, one in cases)
        return [batch["labels"].tolist() for batch in batches]

    stock = labels()
    compatfix.apply(strict=True)
    assert labels() == stock


@pytest.mark.on(transformers=("4.44.0",))
@pytest.mark.parametrize("family", ["Llama", "Mistral", "Qwen2"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_flattened_rows_train_and_score_as_the_same_rows_side_by_side(family, attention):
    def outcome(collate):
        window = {"sliding_window": 4} if family == "Mistral" else {}
        config = getattr(transformers, f"{family}Config")(**models.TEXT, **window, attn_implementation=attention)
        model = models.build(f"{family}ForCausalLM", config)
        options = {"parts": {"data_collator": collate}, "max_steps": 1, "optim": "sgd", "learning_rate": 1.0}
        trainer = training.trainer_for(model, rows, **options)
        trainer.train()
        weights = torch.cat([weight.detach().flatten() for weight in model.parameters()])
        return weights, trainer.evaluate(rows)["eval_loss"]

    compatfix.apply(strict=True)
    rows = [{name: values.tolist() for name, values in row.items()} for row in data.tokens(2)]
    padded, flat = outcome(transformers.default_data_collator), outcome(transformers.DataCollatorWithFlattening())
    assert torch.allclose(padded[0], flat[0], atol=1e-5) and padded[1] == pytest.approx(flat[1], abs=1e-5)


@pytest.mark.on(transformers=("4.44.0",))
def test_a_model_outside_the_trainer_that_flattens_attends_across_gaps_as_before():
    other, positions = models.llama(use_cache=True).eval(), torch.tensor([[0, 1, 5, 6]])
    stock = other(input_ids=positions + 4, position_ids=positions).logits
    compatfix.apply(strict=True)
    training.trainer_for(models.llama(), None, parts={"data_collator": transformers.DataCollatorWithFlattening()})
    assert torch.equal(other(input_ids=positions + 4, position_ids=positions).logits, stock)


@pytest.mark.on(transformers=("4.44.0", "5.0.0"))
@pytest.mark.parametrize(("sequences", "bf16"), [(1, False), (2, False), (2, True)])
def test_a_long_flattened_batch_keeps_one_dense_mask_and_one_sequence_none(sequences, bf16, said):
    compatfix.apply(strict=True)
    model, kept = models.llama(use_cache=True, num_hidden_layers=2, attn_implementation="sdpa"), set()
    rows = [{"input_ids": [5, 6, 7, 8] * (1024 // sequences)}] * sequences
    collate = transformers.DataCollatorWithFlattening()
    training.trainer_for(model, rows, parts={"data_collator": collate})

    def note(tensor):
        kept.update([tensor.data_ptr()] * (tensor.numel() >= 4096**2))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda one: one), torch.autocast("cpu", enabled=bf16):
        logits = model(**collate(rows)).logits[0]
    assert len(kept) == len(said("dense attention mask")) == len(said("kept apart")) == sequences - 1
    assert torch.allclose(logits.chunk(sequences)[0], logits.chunk(sequences)[-1], atol=1e-2 if bf16 else 1e-5)


@pytest.mark.on(transformers=("4.53.1", "5.0.0"))
@pytest.mark.parametrize("why", ["no cache, as TRL asks", "checkpointing", "one sequence", None])
def test_flattened_rows_claims_a_change_only_if_the_weights_differ(why, said):
    def collate(self, rows):
        batch = transformers.DataCollatorWithFlattening.__call__(self, rows)
        return {**batch, "use_cache": False} if why == "no cache, as TRL asks" else batch

    def weights():
        model, collator = models.llama(use_cache=True), type("Own", (transformers.DataCollatorWithFlattening,), {})
        collator.__call__ = collate
        options = {"gradient_checkpointing": why == "checkpointing", "max_steps": 1, "optim": "sgd"}
        options.update(per_device_train_batch_size=1 if why == "one sequence" else 2, learning_rate=1.0)
        training.trainer_for(model, rows, parts={"data_collator": collator()}, **options).train()
        return torch.cat([weight.detach().flatten() for weight in model.parameters()])

    rows = [{"input_ids": row["input_ids"].tolist()} for row in data.tokens(2)]
    stock = weights()
    compatfix.apply(only=["flattened-rows"], strict=True)
    assert torch.allclose(weights(), stock, atol=1e-6) == (not said("flattened-rows")) == bool(why)
