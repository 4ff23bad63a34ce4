"""predict() gives what it gives as published, whatever the results' shape."""

import numpy
import pytest
import torch

import compatfix
from compatfix.probes.kit import data, training

pytestmark = pytest.mark.on(transformers=("4.38.0",))
RESULTS = {
    "ragged": lambda ids, width: ids[:, :width, None] * torch.ones(3),
    "bf16": lambda ids, width: ids[:, :width].bfloat16(),
    "flags": lambda ids, width: ids[:, :width] > 9,
    "a scalar": lambda ids, width: ids.sum(),
    "nested": lambda ids, width: (ids[:, 0], [ids[:, :width], {"inner": (ids[:, 1:] / 2,)}]),
    "of two types": lambda ids, width: ids[:, :width].to(torch.float32 if width % 2 else torch.float64),
}


class Giving(torch.nn.Module):
    def __init__(self, result):
        super().__init__()
        self.result, self.weight = result, torch.nn.Parameter(torch.zeros(()))

    def forward(self, input_ids, labels):
        return {"loss": input_ids.float().mean(), "logits": self.result(input_ids, 2 + int(input_ids[0, 1]) % 7)}


def plain(value):
    if isinstance(value, numpy.ndarray):
        return value.dtype, value.shape, value.tolist()
    return type(value), [(key, plain(one)) for key, one in (value.items() if type(value) is dict else enumerate(value))]


def predicted(result, rows, **options):
    found = training.trainer_for(Giving(result), None, per_device_eval_batch_size=2, **options).predict(
        data.tokens(rows)
    )
    return plain(found.predictions), plain(found.label_ids), found.metrics["test_loss"]


@pytest.mark.parametrize("case", RESULTS)
def test_the_results_are_equal(case):
    settings = [(rows, {"eval_accumulation_steps": steps}) for rows, steps in ((271, None), (135, 5), (2, None))]
    stock = [predicted(RESULTS[case], rows, **options) for rows, options in settings]
    compatfix.apply(only=["eval-concatenation"])
    assert [predicted(RESULTS[case], rows, **options) for rows, options in settings] == stock


@pytest.mark.on(transformers=("4.40.0",))
def test_batches_that_were_asked_for_apart_stay_apart():
    stock = predicted(RESULTS["nested"], 5, eval_do_concat_batches=False)
    compatfix.apply(only=["eval-concatenation"])
    assert predicted(RESULTS["nested"], 5, eval_do_concat_batches=False) == stock


def test_a_result_is_not_kept_as_a_view_of_what_the_next_batch_overwrites():
    buffer = torch.zeros(2, data.WIDTH)
    compatfix.apply(only=["eval-concatenation"])
    (_, _, rows), *_ = predicted(lambda ids, width: buffer.copy_(ids)[:, 0], 8)
    assert rows[2:] == list(range(6, 12))
