"""A resumed run reads the rows, and draws the random numbers, that the unbroken run does."""

import os
import tempfile

import accelerate
import pytest
import torch

import compatfix
from compatfix.probes.kit import data, ranks, scoring
from compatfix.training.resuming import random_state

from . import small

pytestmark = pytest.mark.on(transformers=("4.38.0",))
ROWS = data.tokens(12)


class Reshuffled(data.Stream):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(self.rows[self.epoch :] + self.rows[: self.epoch])


CASES = {
    "collator": {"rows": ROWS[:8], "collate": small.noisy},
    "collator, accumulating": {"rows": ROWS, "collate": small.noisy, "gradient_accumulation_steps": 2},
    "by length": {"rows": ROWS, "per_device_train_batch_size": 4, **scoring.by_length()},
    "not seedable": {"rows": ROWS, "accelerator_config": {"use_seedable_sampler": False}},
    "stream": {"rows": Reshuffled(ROWS[:6])},
    "stream, collator": {"rows": data.Stream(ROWS[:8]), "collate": small.noisy},
    "stream, short windows": {"rows": data.Stream(ROWS[:10]), "gradient_accumulation_steps": 2},
}


def stops_that_differ(**options):
    whole, found = small.trained(output_dir=small.shared_folder(), **options), []
    small.wait_for_all()
    for step in range(1, 7):
        if os.path.exists(checkpoint := f"{whole.args.output_dir}/checkpoint-{step}"):
            again = small.trained(resume=checkpoint, output_dir=small.shared_folder(), **options)
            small.wait_for_all()
            twice = f"{again.args.output_dir}/checkpoint-{step + 1}"
            ends = [
                again,
                *(
                    [small.trained(resume=twice, output_dir=small.shared_folder(), **options)]
                    if step < 6 and os.path.exists(twice)
                    else []
                ),
            ]
            if any((small.weights(one), one.state.epoch) != (small.weights(whole), whole.state.epoch) for one in ends):
                found.append(step)
    return found


@pytest.mark.parametrize("case", CASES)
def test_from_every_step_and_again_from_the_next(case):
    compatfix.apply()
    assert stops_that_differ(**CASES[case]) == []


def test_a_stream_that_is_saved_at_the_end_of_each_pass():
    compatfix.apply()
    assert stops_that_differ(**CASES["stream"], save_strategy="epoch") == []


@pytest.mark.parametrize("case", ["collator, accumulating", "not seedable", "stream, collator"])
def test_on_two_ranks(case):
    compatfix.apply()
    assert ranks.on_two_ranks(lambda: stops_that_differ(**CASES[case])) == []


@pytest.mark.parametrize("case", ["collator", "by length", "not seedable"])
def test_an_unbroken_run_is_as_before_and_its_checkpoint_resumes_without_compatfix(case):
    stock = small.trained(**CASES[case])
    compatfix.apply(only=["resume-shuffle"])
    patched = small.trained(**CASES[case])
    assert small.weights(patched) == small.weights(stock)
    compatfix.revert()
    with random_state.numpy_arrays_allowed():
        ends = [small.trained(resume=f"{one.args.output_dir}/checkpoint-5", **CASES[case]) for one in (stock, patched)]
        compatfix.apply(only=["resume-shuffle"])
        ends.append(small.trained(resume=f"{stock.args.output_dir}/checkpoint-5", **CASES[case]))
    assert small.weights(ends[0]) == small.weights(ends[1]) == small.weights(ends[2])


def test_data_that_draws_nothing_adds_nothing_to_the_checkpoint_and_is_not_read_again():
    def outcome():
        calls = []
        checkpoint = f"{small.trained(ROWS, max_steps=4).args.output_dir}/checkpoint-3"
        with random_state.numpy_arrays_allowed():
            small.trained(ROWS, checkpoint, collate=lambda rows: calls.append(1) or data.collate(rows), max_steps=4)
        with random_state.numpy_arrays_allowed():
            return len(calls), list(torch.load(f"{checkpoint}/rng_state.pth", weights_only=True))

    stock = outcome()
    compatfix.apply(only=["resume-shuffle"])
    assert outcome() == stock


@pytest.mark.parametrize("rows", [ROWS[:6], data.Stream(ROWS[:6])], ids=["list", "stream"])
def test_ignore_data_skip_wins(rows):
    compatfix.apply()
    checkpoint = f"{small.trained(rows, collate=small.noisy).args.output_dir}/checkpoint-4"
    assert sorted(small.trained(rows, checkpoint, ignore_data_skip=True).model.seen[:6]) == list(range(6))


@pytest.mark.parametrize(
    ("size", "steps"), [(2, 2), (2, 1), (8, 1), pytest.param(1, 2, marks=pytest.mark.on(transformers=("5.2.0",)))]
)
@pytest.mark.parametrize("stop", [2, 6])
def test_another_batch_size_trains_the_rows_that_were_left(size, steps, stop):
    compatfix.apply()
    options = {"rows": data.tokens(16), "num_train_epochs": 2, "max_steps": -1}
    whole = small.trained(per_device_train_batch_size=4, **options)
    options.update(per_device_train_batch_size=size, gradient_accumulation_steps=steps)
    again = small.trained(resume=f"{whole.args.output_dir}/checkpoint-{stop}", **options)
    assert again.model.seen == whole.model.seen[4 * stop :] and again.state.global_step == again.state.max_steps
    if again.state.global_step > stop + 1:
        twice = small.trained(resume=f"{again.args.output_dir}/checkpoint-{stop + 1}", **options)
        assert small.weights(twice) == small.weights(again)


def test_max_steps_wins_over_the_rows_that_were_left():
    compatfix.apply()
    whole = small.trained(data.tokens(16), per_device_train_batch_size=4, max_steps=4)
    assert small.trained(data.tokens(16), f"{whole.args.output_dir}/checkpoint-3", max_steps=8).state.global_step == 8


def plain_loop(seedable, folders, stop=0):
    """Three epochs, as accelerate's examples resume them."""
    config = accelerate.DataLoaderConfiguration(use_seedable_sampler=seedable)
    torch.manual_seed(0)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
    rows = torch.utils.data.DataLoader(ROWS, batch_size=2, shuffle=True, collate_fn=small.noisy)
    loader, seen = accelerator.prepare(rows), []
    if stop:
        accelerator.load_state(f"{folders}/{stop}")
    first, skipped = divmod(stop, len(loader))
    for epoch in range(first, 3):
        for batch in accelerator.skip_first_batches(loader, skipped) if epoch == first and stop else loader:
            seen.append((batch["labels"].sum() + torch.rand(())).item())
            if not stop:
                accelerator.save_state(f"{folders}/{len(seen)}")
    return seen


@pytest.mark.parametrize("seedable", [False, True])
@pytest.mark.parametrize("launch", [lambda work: work(), ranks.on_two_ranks], ids=["one rank", "two ranks"])
def test_a_plain_loop_resumes_from_every_batch(seedable, launch, tmp_path):
    def work():
        whole = plain_loop(seedable, tmp_path)
        small.wait_for_all()
        return [stop for stop in range(1, len(whole)) if plain_loop(seedable, tmp_path, stop) != whole[stop:]]

    compatfix.apply()
    assert launch(work) == []


@pytest.mark.parametrize("stop", [4, 6])
@pytest.mark.parametrize("way", ["from the first epoch", "set_epoch"])
def test_a_loop_that_drops_the_batches_that_it_has_seen(way, stop, tmp_path):
    def run(resume):
        accelerator, seen = accelerate.Accelerator(cpu=True), []
        seeded = {"shuffle": True, "generator": torch.Generator().manual_seed(1)}
        loader = accelerator.prepare(torch.utils.data.DataLoader(range(8), batch_size=2, **seeded))
        first = stop // 4 if resume and way == "set_epoch" else 0
        if resume:
            accelerator.load_state(tmp_path)
        if first:
            loader.set_epoch(first)
        for step, batch in enumerate((batch for _ in range(first, 3) for batch in loader), 4 * first + 1):
            seen += batch.tolist() if step > stop else []
            if step == stop and not resume:
                accelerator.save_state(tmp_path)
        return seen

    compatfix.apply(strict=True)
    assert run(False) == run(True)


@pytest.mark.parametrize("seedable", [False, True])
@pytest.mark.parametrize("first", [0, 2], ids=["drops two epochs", "starts at the third"])
def test_a_loop_that_saves_between_epochs(first, seedable, tmp_path):
    def run(resume):
        config = accelerate.DataLoaderConfiguration(use_seedable_sampler=seedable)
        accelerator, seen = accelerate.Accelerator(cpu=True, dataloader_config=config), []
        seeded = {"shuffle": True, "generator": torch.Generator().manual_seed(1)}
        model, loader = accelerator.prepare(small.Small(), torch.utils.data.DataLoader(range(8), 4, **seeded))
        if resume:
            accelerator.load_state(tmp_path)
        for epoch in range(first if resume else 0, 6):
            for batch in loader:
                if epoch >= 2:
                    seen += batch.tolist()
                    accelerator.backward(model.layer.bias.sum())
            if epoch == 1 and not resume:
                accelerator.save_state(tmp_path)
        return seen

    compatfix.apply(strict=True)
    assert run(False) == run(True)


def test_a_loop_that_rolls_back_or_sets_the_epoch_keeps_its_own():
    compatfix.apply()
    accelerator, folder = accelerate.Accelerator(cpu=True), tempfile.mkdtemp()
    loader = accelerator.prepare(torch.utils.data.DataLoader(range(4), shuffle=True))
    list(loader), list(loader)
    accelerator.save_state(folder)
    loader.set_epoch(1)
    accelerator.load_state(folder)
    assert loader.iteration == 1


def test_only_a_scheduler_that_takes_a_score_steps_once_on_two_ranks():
    def work():
        optimizer, schedulers = torch.optim.SGD(small.Small().parameters(), lr=1.0), torch.optim.lr_scheduler
        both = schedulers.ReduceLROnPlateau(optimizer), schedulers.StepLR(optimizer, 9)
        _, plateau, stepping = accelerate.Accelerator(cpu=True).prepare(optimizer, *both)
        plateau.step(1.0), stepping.step()
        return [one.last_epoch for one in both], "step" in plateau.state_dict()

    compatfix.apply()
    assert ranks.on_two_ranks(work) == ([1, 2], False)


def test_a_checkpoint_without_the_datas_random_state_gets_a_warning(said):
    noisy, plain = CASES["collator"], {"rows": ROWS[:8]}
    earlier = [small.trained(**options).args.output_dir for options in (noisy, plain)]
    compatfix.apply(strict=True)
    small.trained(resume=f"{earlier[1]}/checkpoint-1", **plain)
    for options in (noisy, CASES["stream, collator"]):
        folder = small.trained(**options).args.output_dir
        for step in (1, 4):  # within a pass, and at its end
            small.trained(resume=f"{folder}/checkpoint-{step}", **options)
    assert not said("lacks their state")
    small.trained(resume=f"{earlier[0]}/checkpoint-1", **noisy)
    assert len(said("lacks their state")) == 1
