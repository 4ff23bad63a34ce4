"""Scoring and shuffling: other cases than the probes', and code that was right without the fixes."""

import multiprocessing

import pytest
import torch
import transformers
from accelerate import Accelerator, data_loader

import compatfix
from compatfix.probes.data.sampler_epoch import Rotating
from compatfix.probes.kit import data, ranks, scoring, training

pytestmark = pytest.mark.on(transformers=("4.38.0",))
groups_predictions = pytest.mark.on(transformers=("4.46.0",))
ROWS = data.tokens(12)
IN_ORDER = list(range(12))


def echo(cls=None, parts=None, **options):
    return training.trainer_for(scoring.Echo(), ROWS, cls, parts, **options)


def test_predictions_and_metrics_come_in_order_on_two_ranks():
    def work():
        metrics = {"compute_metrics": lambda result: {"ordered": result.predictions.tolist() == IN_ORDER[:11]}}
        trainer = echo(parts=metrics, **scoring.by_length())
        return trainer.predict(ROWS[:11]).predictions.tolist(), trainer.evaluate(ROWS[:11])["eval_ordered"]

    compatfix.apply()
    assert ranks.on_two_ranks(work) == (IN_ORDER[:11], True)


@groups_predictions
def test_code_that_sorts_predictions_back_stays_right():
    compatfix.apply()
    trainer = echo(**scoring.by_length())
    torch.manual_seed(0)
    order = [number for batch in trainer.get_test_dataloader(ROWS) for number in data.numbers(batch["input_ids"])]
    torch.manual_seed(0)
    assert trainer.predict(ROWS).predictions[torch.tensor(order).argsort()].tolist() == IN_ORDER


@groups_predictions
def test_a_loss_alone_and_a_subclasss_sampler_stay_grouped():
    class Own(transformers.Trainer):
        def _get_eval_sampler(self, eval_dataset):
            return transformers.trainer_pt_utils.LengthGroupedSampler(2, eval_dataset)

    def orders():
        plain = echo(**scoring.by_length())
        plain.evaluate(ROWS)
        return plain.model.seen, echo(Own).predict(ROWS).predictions.tolist()

    stock = orders()
    compatfix.apply()
    assert orders() == stock and IN_ORDER not in stock


def test_each_set_gets_its_own_score_and_the_workers_do_not_pile_up():
    compatfix.apply()
    trainer = echo(parts={"eval_dataset": {"a": ROWS[:2], "b": ROWS[2:4]}}, **scoring.WORKERS)
    scores = trainer.evaluate()
    assert (scores["eval_a_loss"], scores["eval_b_loss"]) == (0.5, 2.5)
    trainer.eval_dataset = ROWS[4:6]
    assert [trainer.evaluate(rows)["eval_loss"] for rows in (None, ROWS[6:8], None)] == [4.5, 6.5, 4.5]
    assert len(multiprocessing.active_children()) <= 3


@pytest.mark.on(transformers=("4.55.0",))
def test_the_same_set_keeps_its_loader():
    compatfix.apply()
    trainer = echo(parts={"eval_dataset": ROWS}, **scoring.WORKERS)
    assert trainer.get_eval_dataloader() is trainer.get_eval_dataloader(ROWS)


def sharded(**sampling):
    Accelerator(cpu=True)
    return data_loader.prepare_data_loader(
        torch.utils.data.DataLoader(range(8), **sampling), num_processes=2, process_index=0
    )


def first_row(loader):
    return int(list(loader)[0][0])


def test_a_sharded_batch_sampler_follows_set_epoch_also_when_batches_are_skipped():
    compatfix.apply()
    loader = sharded(batch_sampler=Rotating())
    assert [loader.set_epoch(epoch) or first_row(loader) for epoch in (3, 3, 0, 2)] == [3, 3, 0, 2]
    loader.set_epoch(2)
    assert first_row(data_loader.skip_first_batches(loader, 1)) == 6


def test_a_sharded_sampler_is_told_the_epoch():
    compatfix.apply()
    sampler = torch.utils.data.DistributedSampler(range(8), num_replicas=1, rank=0)
    sharded(sampler=sampler, batch_size=2).set_epoch(4)
    assert sampler.epoch == 4


def test_an_epoch_that_the_user_or_the_sampler_sets_wins():
    class Counting(Rotating):
        def __iter__(self):
            self.epoch += 2
            return super().__iter__()

    compatfix.apply()
    sampler = Rotating()
    loader, counting = sharded(batch_sampler=sampler), sharded(batch_sampler=Counting())
    assert [sampler.set_epoch(epoch) or first_row(loader) for epoch in (5, 6, 7)] == [5, 6, 7]
    assert [first_row(counting) for _ in range(3)] == [2, 4, 6]


def test_a_sampler_that_does_not_show_its_epoch_is_told_it_unless_the_user_tells_it():
    class Hidden:
        batch_size, drop_last, sampler, start = 2, False, None, 0

        def set_epoch(self, epoch):
            self.start = epoch

        def __len__(self):
            return 4

        def __iter__(self):
            yield from torch.arange(8).roll(-self.start).view(4, 2).tolist()

    compatfix.apply(strict=True)
    sampler = Hidden()
    told, untold = sharded(batch_sampler=sampler), sharded(batch_sampler=Hidden())
    assert [sampler.set_epoch(epoch) or first_row(told) for epoch in (5, 6, 7)] == [5, 6, 7]
    assert [first_row(untold) for _ in range(3)] == [0, 1, 2]


def seen(cls=None, **options):
    trainer = echo(cls, **options)
    trainer.train()
    return trainer.model.seen


def test_the_first_epoch_and_the_default_and_own_samplers_shuffle_as_before():
    class Seeded(transformers.Trainer):
        def _get_train_sampler(self, *args):
            sampler = super()._get_train_sampler(*args)
            sampler.generator = torch.Generator().manual_seed(3)
            return sampler

    def orders():
        grouped = scoring.by_length()
        return (
            seen(num_train_epochs=1, **grouped),
            seen(num_train_epochs=2),
            seen(Seeded, num_train_epochs=2, **grouped),
        )

    stock = orders()
    compatfix.apply()
    assert orders() == stock


def test_grouped_epochs_differ_from_each_other():
    compatfix.apply()
    rows = seen(num_train_epochs=3, **scoring.by_length())
    epochs = [tuple(rows[start : start + 12]) for start in (0, 12, 24)]
    assert len(set(epochs)) == 3 and all(sorted(epoch) == IN_ORDER for epoch in epochs)


@pytest.mark.on(transformers=(None, "4.46.0"))
def test_data_seed_alone_decides_the_order_and_without_it_nothing_changes():
    stock = seen(seed=5, num_train_epochs=2)
    compatfix.apply()
    assert seen(seed=5, num_train_epochs=2) == seen(seed=9, data_seed=5, num_train_epochs=2) == stock
