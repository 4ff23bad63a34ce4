"""Length grouping gives the unpatched order, whatever the dataset is, and runs the user's code as often."""

import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.trainer_pt_utils import DistributedLengthGroupedSampler, LengthGroupedSampler

import compatfix
from compatfix.probes.kit import data, scoring, training
from compatfix.probes.speed.length_grouping import probe

with_datasets = pytest.mark.on(datasets=())


def table(lengths=tuple(1 + i * i % 11 for i in range(30)), **columns):
    import datasets

    return datasets.Dataset.from_dict({"input_ids": [[4] * n for n in lengths], "length": list(lengths), **columns})


def same_both_ways(action):
    """The result or the error of an action, which must be the same patched, as must the random state after it."""

    def outcome():
        torch.manual_seed(0)
        try:
            result = action()
        except (TypeError, KeyError, ValueError, IndexError) as error:
            result = repr(error)
        return result, torch.get_rng_state().tolist()

    compatfix.revert()
    unpatched = outcome()
    compatfix.apply(only=["length-grouping"], strict=True)
    assert outcome() == unpatched
    return unpatched[0]


def two_epochs(dataset, column=None, name=None):
    sampler = LengthGroupedSampler(2, dataset, dataset[column] if column else None, name)
    return list(sampler), list(sampler), type(sampler.lengths), type(sampler.lengths[0])


@with_datasets
def test_the_order_is_the_same_for_any_view_of_a_table():
    import datasets

    @settings(max_examples=20, deadline=None, derandomize=True, database=None)
    @given(st.lists(st.integers(1, 6), min_size=2, max_size=30), st.sampled_from([None, "torch", "numpy"]), st.data())
    def check(lengths, form, draws):
        dataset = datasets.concatenate_datasets([table(lengths), table(lengths[::-1])])
        some = st.lists(st.integers(0, len(dataset) - 1), min_size=1, max_size=40)
        dataset = dataset.select(draws.draw(some | st.just(range(1, len(dataset))))).with_format(form)
        for column in (None, "length"):
            same_both_ways(lambda column=column: two_epochs(dataset, column))

    check()
    assert sorted(two_epochs(table())[0]) == list(range(30))


@with_datasets
def test_unusual_columns_give_the_same_order_or_the_same_error():
    import datasets

    close = [1 + i * 1e-12 for i in range(30)]  # equal as float32
    odd = table(close=close, text=["é" * (i % 4) for i in range(30)], holes=[[1], None] * 15, gaps=[1, None] * 15)
    records = datasets.Features({"input_ids": datasets.Sequence({"a": datasets.Value("int8")})})
    cases = [
        *((odd, None, name) for name in ("text", "holes", "length", "absent")),
        *((odd.with_format(form), column) for form in (None, "torch") for column in ("close", "gaps")),
        (odd.with_format("torch", columns=["length"]),),
        (table().with_format("pandas"),),
        (table().select([]),),
        (datasets.Dataset.from_dict({"input_ids": [{"a": [1] * n} for n in range(1, 9)]}, records),),
    ]
    outcomes = [same_both_ways(lambda case=case: two_epochs(*case)) for case in cases]
    assert {type(one) for one in outcomes} == {str, tuple}


@with_datasets
@pytest.mark.parametrize("column", [None, "length"])
def test_a_transform_or_a_subclass_decides_the_lengths(column):
    import datasets

    calls = []

    def cut(batch):
        calls.append(None)
        return {name: [one[:3] if name == "input_ids" else -one for one in values] for name, values in batch.items()}

    class Own(datasets.Dataset):
        def __iter__(self):
            return ({"input_ids": [4] * i} for i in range(len(self)))

    def order(dataset):
        calls.clear()
        return two_epochs(dataset, column), len(calls)

    plain = same_both_ways(lambda: order(table()))
    assert same_both_ways(lambda: order(table().with_transform(cut))) != plain
    assert (same_both_ways(lambda: order(Own(table().data))) == plain) == bool(column)


@with_datasets
def test_ranks_and_pickles_get_the_same_order():
    def orders():
        of_rank = DistributedLengthGroupedSampler(2, num_replicas=2, rank=1, lengths=table()["length"])
        return list(of_rank), list(pickle.loads(pickle.dumps(LengthGroupedSampler(2, table()))))

    assert list(map(len, same_both_ways(orders))) == [15, 30]


@pytest.mark.parametrize("disable_tqdm", [False, True])
def test_measuring_shows_progress_unless_disabled_and_reads_no_more(disable_tqdm, capfd):
    class Examples(torch.utils.data.Dataset):
        def __init__(self):
            self.read, self.examples = [], data.tokens(8)

        def __len__(self):
            return 8

        def __getitem__(self, index):
            self.read.append(index)
            return self.examples[index]

    def train():
        examples = Examples()
        training.trainer_for(scoring.Echo(), examples, disable_tqdm=disable_tqdm, **scoring.by_length()).train()
        return examples.read

    assert len(same_both_ways(train)) > 8
    assert ("Measuring lengths" in capfd.readouterr().err) != disable_tqdm
    LengthGroupedSampler(2, Examples())
    assert "Measuring lengths" not in capfd.readouterr().err


@with_datasets
def test_a_table_is_not_read_an_example_at_a_time():
    """The matrix runs this fix's probe only in environments that have no datasets."""
    assert "without a length column" in probe().measured
    compatfix.apply(only=["length-grouping"], strict=True)
    assert not probe().broken
