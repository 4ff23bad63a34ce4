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
