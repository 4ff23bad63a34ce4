"""Each row is scored once, with all its labels."""

import pytest
import torch
import transformers

import compatfix
from compatfix.probes.data import nested_labels, seq2seq_rows
from compatfix.probes.kit import data, models, ranks, scoring, training

pytestmark = pytest.mark.on(transformers=("4.38.0",))
on_ranks = pytest.mark.parametrize("run", [lambda work: work(), ranks.on_two_ranks], ids=["alone", "two-ranks"])


@on_ranks
def test_seq2seq_keeps_every_sequence_of_each_row_and_weighs_the_loss_by_rows(run):
    def work():
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
        model = models.build("T5ForConditionalGeneration", transformers.T5Config(vocab_size=data.WORDS, **sizes))
        trainer = seq2seq_rows.trainer(model, per_device_eval_batch_size=2, predict_with_generate=True)
        result = trainer.predict(data.tokens(5), num_beams=2, num_return_sequences=2, max_length=3)
        loss = seq2seq_rows.trainer(scoring.Echo(), per_device_eval_batch_size=2).evaluate(data.tokens(6 - alone))
        return len(result.predictions), data.numbers(result.label_ids), loss["eval_loss"]

    compatfix.apply(strict=True)
    alone = run is not ranks.on_two_ranks
    assert run(work) == (10, [0, 1, 2, 3, 4], 2.0 if alone else 2.5)


class Segmenter(nested_labels.Detector):
    def forward(self, pixel_values, mask_labels, class_labels):
        return {"loss": pixel_values.mean(), "logits": pixel_values.repeat_interleave(3, 0)}


def segments(counts):
    masks, kinds = [torch.ones(count, 2, 2) for count in counts], [torch.arange(count) for count in counts]
    return {"pixel_values": torch.tensor(counts)[:, None].float(), "mask_labels": masks, "class_labels": kinds}


@pytest.mark.on(transformers=("4.41.0",))
@on_ranks
def test_labels_that_are_lists_by_row_and_several_outputs_a_row_come_whole(run):
    def predicted(model, collate):
        options = {"per_device_eval_batch_size": 2, "eval_do_concat_batches": False}
        return training.trainer_for(model, None, parts={"data_collator": collate}, **options).predict(counts)

    def work():
        found, boxed = predicted(Segmenter(), segments), predicted(nested_labels.Detector(), nested_labels.collate)
        by_field = [[len(one) for batch in found.label_ids for one in batch[field]] for field in (0, 1)]
        outputs = [value for batch in found.predictions for value in batch.flatten().tolist()]
        return [*by_field, [len(one["boxes"]) for batch in boxed.label_ids for one in batch], outputs[::3]]

    compatfix.apply(strict=True)
    counts = [3, 1, 4, 2, 5]
    assert run(work) == [counts] * 4


def test_a_collator_that_fills_the_last_batch_and_a_users_own_gathering_are_as_before():
    def outcomes():
        filling = {"data_collator": lambda rows: data.collate((rows * 4)[:4])}
        full = training.trainer_for(scoring.Echo(), None, parts=filling, per_device_eval_batch_size=4)
        own = training.trainer_for(scoring.Echo(), None, per_device_eval_batch_size=4)
        own.gather_function = own.accelerator.gather
        results = (trainer.predict(data.tokens(5)) for trainer in (full, own))
        return [(one.predictions.tolist(), one.metrics["test_loss"]) for one in results]

    stock = outcomes()
    compatfix.apply(strict=True)
    assert outcomes() == stock


@pytest.mark.parametrize("steps", [None, 5])
@pytest.mark.parametrize("change", [3, 70])
def test_results_of_several_types_are_promoted_as_before(change, steps):
    class Changing(torch.nn.Linear):
        calls = 0

        def forward(self, input_ids, labels):
            self.calls += 1
            return {"loss": self.bias.sum(), "logits": input_ids.half() / 3 if self.calls == change else input_ids}

    def predicted():
        options = {"per_device_eval_batch_size": 1, "eval_accumulation_steps": steps}
        found = training.trainer_for(Changing(1, 1), None, **options).predict(data.tokens(72)).predictions
        return found.dtype, found.tolist()

    stock = predicted()
    compatfix.apply(only=["eval-concatenation"])
    assert predicted() == stock
