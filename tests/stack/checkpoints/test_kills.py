"""Runs that are killed, and the folders that they leave."""

import itertools
import multiprocessing
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import transformers

import compatfix
from compatfix.probes.kit import data, models, ranks, scoring, training
from compatfix.training.resuming import checkpoint

from . import small

pytestmark = pytest.mark.on(transformers=("4.38.0",))
ROWS, KILLS = data.tokens(8), 50


def verdict(folder):
    return os.path.isdir(folder) and checkpoint.judge(str(folder)).verdict


def run(folder, moment=None):
    """Train, and SIGKILL every rank as the first makes its `moment`th call. Gives the weights, and the calls."""
    trainer = small.trainer_for(ROWS, small.noisy, output_dir=str(folder), max_steps=3, save_total_limit=1)
    processes = ranks.from_both(os.getpid()) if trainer.args.world_size > 1 else []
    calls = itertools.count()

    def count(frame, event, argument):
        if event == "c_call" and next(calls) == moment and trainer.args.process_index == 0:
            for process in (*(one for one in processes if one != os.getpid()), os.getpid()):
                os.kill(process, signal.SIGKILL)

    class Counting(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            sys.setprofile(count)

    trainer.add_callback(Counting)
    trainer.train()
    sys.setprofile(None)
    return small.weights(trainer), next(calls)


def resumed(folder):
    options = {"output_dir": str(folder), "max_steps": 3, "save_total_limit": 1, "collate": small.noisy}
    has_begun = any(folder.glob("checkpoint-*"))
    trainer = small.trainer_for(ROWS, **options)
    small.wait_for_all()
    if has_begun and verdict(folder / "checkpoint-3") == checkpoint.WHOLE:  # the run is complete
        trainer._load_from_checkpoint(str(folder / "checkpoint-3"))
    else:
        trainer.train(has_begun)
    small.wait_for_all()
    return small.weights(trainer)


def in_a_fork(action):
    receiving, sending = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=lambda: sending.send(action()))
    child.start()
    sending.close()
    try:
        return receiving.recv()
    finally:
        child.join()


@pytest.mark.parametrize("launch", [in_a_fork, ranks.on_two_ranks], ids=["one rank", "two ranks"])
def test_every_resume_after_a_kill_ends_with_the_unbroken_runs_weights(launch, tmp_path):
    compatfix.apply()
    wanted, calls = launch(lambda: run(tmp_path / "unbroken"))
    moments, folders = random.Random(0).sample(range(calls * 9 // 10), KILLS), []
    for moment in moments:
        folders.append(tmp_path / str(moment))
        with pytest.raises((EOFError, RuntimeError), match=r"^$|onnection"):
            launch(lambda moment=moment: run(folders[-1], moment))
    cut = [one for one in folders if [*map(verdict, checkpoint.newest_first(one)[:1])] == [checkpoint.CUT]]
    assert len(cut) >= 10
    ends = launch(lambda: [resumed(folder) for folder in folders])
    assert [moment for moment, end in zip(moments, ends) if end != wanted] == []


def test_a_checkpoint_is_not_marked_whole_before_a_slow_rank_has_written(tmp_path):
    class Slow(transformers.Trainer):
        def _save_rng_state(self, output_dir):
            if self.args.process_index:
                while not Path(output_dir, "rng_state_0.pth").exists():
                    time.sleep(0.01)
                time.sleep(0.3)
                self.too_early = Path(output_dir, checkpoint.STATE).exists()
            super()._save_rng_state(output_dir)

    def work():
        compatfix.apply()
        trainer = small.trained(ROWS, cls=Slow, output_dir=str(tmp_path), max_steps=1)
        return ranks.from_both(getattr(trainer, "too_early", None))

    assert ranks.on_two_ranks(work) == [None, False]


def test_nodes_with_disks_of_their_own_go_on_from_the_same_step(tmp_path):
    def work():
        compatfix.apply()
        whole = small.trained(ROWS, output_dir=str(tmp_path / "all"), max_steps=3)
        small.wait_for_all()
        own = shutil.copytree(tmp_path / "all", tmp_path / os.environ["RANK"])
        if whole.args.process_index:
            os.remove(own / "checkpoint-3" / checkpoint.STATE)
        again = small.trained(ROWS, True, output_dir=str(own), max_steps=3, save_on_each_node=True)
        return ranks.from_both(again.model.seen == whole.model.seen[4:])

    assert ranks.on_two_ranks(work) == [True, True]


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.pt", "rng_state.pth", "trainer_state.json"])
def test_a_cut_file_is_named_and_passed_over_unless_that_checkpoint_was_asked_for(name, said, tmp_path):
    compatfix.apply()
    whole = small.trained(ROWS, output_dir=str(tmp_path), max_steps=2)
    file = tmp_path / "checkpoint-2" / name
    os.truncate(file, file.stat().st_size - 30)
    with pytest.raises(Exception, match=r"(?i)header|zip|char|Invalid argument"):
        small.trained(ROWS, str(file.parent), max_steps=3)
    assert transformers.trainer_utils.get_last_checkpoint(tmp_path) == str(tmp_path / "checkpoint-1")
    assert small.weights(small.trained(ROWS, True, output_dir=str(tmp_path), max_steps=2)) == small.weights(whole)
    assert name in said("skipping checkpoint-2")[0]


def test_folders_that_trainer_did_not_write_are_found_as_before_and_never_trained_over(tmp_path):
    compatfix.apply()
    for step in (40, 50):
        (tmp_path / f"checkpoint-{step}").mkdir()
    assert transformers.trainer_utils.get_last_checkpoint(tmp_path) == str(tmp_path / "checkpoint-50")
    (tmp_path / "checkpoint-40").rmdir()
    with pytest.raises(ValueError, match="valid checkpoint"):
        small.trained(ROWS, True, output_dir=str(tmp_path))


def test_a_kill_in_the_save_after_the_first_epoch_leaves_the_start(tmp_path):
    compatfix.apply()
    (tmp_path / "checkpoint-4").mkdir()
    assert small.trained(ROWS, True, output_dir=str(tmp_path), save_strategy="epoch").state.global_step == 7


def test_a_checkpoint_that_is_half_overwritten_is_not_taken_for_whole(tmp_path):
    class Stopped(transformers.Trainer):
        def _save_optimizer_and_scheduler(self, output_dir):
            raise KeyboardInterrupt

    compatfix.apply()
    small.trained(ROWS, output_dir=str(tmp_path), max_steps=1)
    with pytest.raises(KeyboardInterrupt):
        small.trained(ROWS, cls=Stopped, output_dir=str(tmp_path))
    assert verdict(tmp_path / "checkpoint-1") == checkpoint.CUT


def steps_in(folder):
    return sorted(int(path.name.split("-")[1]) for path in Path(folder).glob("checkpoint-*"))


@pytest.mark.parametrize("limit", [1, 2, 3])
def test_rotation_keeps_the_new_runs_checkpoints_beside_all_that_upstream_keeps(limit, tmp_path):
    compatfix.apply()
    small.trained(ROWS, output_dir=str(tmp_path), save_total_limit=limit)
    for step in steps_in(tmp_path):
        os.utime(tmp_path / f"checkpoint-{step}", (0, time.time() + 60 + step))
    small.trained(ROWS, output_dir=str(tmp_path), save_total_limit=limit, max_steps=2)
    assert steps_in(tmp_path) == [[2, 7], [1, 2, 6, 7], [1, 2, 5, 6, 7]][limit - 1]


def test_rotation_deletes_a_cut_checkpoint_before_a_whole_one(tmp_path):
    compatfix.apply()
    small.trained(ROWS, output_dir=str(tmp_path), max_steps=2)
    (tmp_path / "checkpoint-9").mkdir()
    small.trained(ROWS, True, output_dir=str(tmp_path), save_total_limit=2, max_steps=3)
    assert steps_in(tmp_path) == [2, 3]


@pytest.mark.parametrize("limit", [1, 2])
def test_rotation_of_one_run_is_as_before(limit, said):
    def kept():
        trainer = scoring.with_scores([0.5, 0.9, 0.1, 0.2, 0.3], save_steps=1, save_total_limit=limit)
        trainer.train()
        return steps_in(trainer.args.output_dir)

    stock = kept()
    compatfix.apply()
    assert kept() == stock and not said("rotation-order")


def test_a_model_that_was_saved_alone_is_found_but_not_resumed_from(tmp_path):
    compatfix.apply()
    whole = small.trained(ROWS, output_dir=str(tmp_path), max_steps=4, save_steps=3)
    shutil.rmtree(tmp_path / "checkpoint-4", ignore_errors=True)
    whole.save_model(str(tmp_path / "checkpoint-5"))
    last = transformers.trainer_utils.get_last_checkpoint(tmp_path)
    assert last == str(tmp_path / "checkpoint-5")
    for resume in (last, True):
        again = small.trained(ROWS, resume, output_dir=str(tmp_path), max_steps=4, save_strategy="no")
        assert again.model.seen == whole.model.seen[6:]
        shutil.rmtree(tmp_path / "checkpoint-4", ignore_errors=True)


@pytest.mark.parametrize(("saved", "limit", "kept"), [(7, 3, [6, 7, 8]), (9, 1, [8, 9])])
def test_rotation_gives_a_model_that_was_saved_alone_its_turn(saved, limit, kept, tmp_path):
    class Saving(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 7:
                trainer.save_model(str(tmp_path / f"checkpoint-{saved}"))

    compatfix.apply()
    trainer = small.trainer_for(ROWS, output_dir=str(tmp_path), save_steps=2, max_steps=8, save_total_limit=limit)
    trainer.add_callback(Saving)
    trainer.train()
    assert steps_in(tmp_path) == kept


def test_a_resume_from_the_middle_keeps_the_finished_runs_end(tmp_path):
    compatfix.apply()
    small.trained(ROWS, output_dir=str(tmp_path), save_steps=2, max_steps=8)
    small.trained(ROWS, str(tmp_path / "checkpoint-4"), output_dir=str(tmp_path), max_steps=5, save_total_limit=2)
    assert {5, 8} <= set(steps_in(tmp_path))


@pytest.mark.parametrize("asked", ["by name", "last", "found"])
@pytest.mark.parametrize("earlier", [False, True], ids=["first", "later"])
def test_weights_alone_are_never_saved_over(asked, earlier, tmp_path):
    compatfix.apply()
    small.trained(ROWS, output_dir=str(tmp_path), max_steps=1 + earlier)
    folder = Path(checkpoint.newest_first(tmp_path)[0])
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth", checkpoint.STATE):
        os.remove(folder / name)
    weights = (folder / "model.safetensors").read_bytes()
    resume = {"by name": str(folder), "last": True, "found": transformers.trainer_utils.get_last_checkpoint(tmp_path)}
    with pytest.raises(FileNotFoundError):
        small.trained(ROWS, resume[asked], output_dir=str(tmp_path), learning_rate=1.0)
    assert (folder / "model.safetensors").read_bytes() == weights


def test_a_cut_first_save_is_dropped_only_if_it_was_not_named(tmp_path):
    compatfix.apply()
    (tmp_path / "checkpoint-1").mkdir()
    found = transformers.trainer_utils.get_last_checkpoint(tmp_path)
    with pytest.raises(ValueError, match="valid checkpoint"):
        small.trained(ROWS, str(tmp_path / "checkpoint-1"), output_dir=str(tmp_path))
    assert small.trained(ROWS, found, output_dir=str(tmp_path)).state.global_step == 7
    assert not list(tmp_path.glob(f"*/{checkpoint.INCOMPLETE}"))


@pytest.mark.parametrize("name", ["sft/adapter_model.bin", "notes.txt", "optimizer.pt"])
def test_rotation_deletes_no_folder_early_that_is_not_proved_cut(name, tmp_path):
    compatfix.apply()
    small.trained(ROWS, output_dir=str(tmp_path), save_steps=2, max_steps=4)
    (file := tmp_path / "checkpoint-5" / name).parent.mkdir(parents=True)
    file.write_text("mine")
    small.trained(
        ROWS, str(tmp_path / "checkpoint-4"), output_dir=str(tmp_path), save_steps=2, max_steps=6, save_total_limit=3
    )
    assert steps_in(tmp_path) == [4, 5, 6]


def test_status_prints_the_plan_of_a_resume(tmp_path):
    compatfix.apply()
    small.trained(ROWS, output_dir=str(tmp_path), max_steps=1)
    assert not compatfix.status().resume
    small.trained(ROWS, True, output_dir=str(tmp_path), max_steps=2)
    assert f"resume: from {tmp_path / 'checkpoint-1'}; " in str(compatfix.status())


def test_a_finished_checkpoint_that_the_user_stripped_is_neither_saved_over_nor_deleted_early(tmp_path):
    compatfix.apply()
    only, several = tmp_path / "only", tmp_path / "several"
    small.trained(ROWS, output_dir=str(only), max_steps=1)
    (only / "checkpoint-1" / checkpoint.STATE).unlink()
    with pytest.raises(FileNotFoundError):
        small.trained(ROWS, True, output_dir=str(only))

    small.trained(ROWS, output_dir=str(several), max_steps=3)
    os.truncate(several / "checkpoint-2" / "optimizer.pt", 0)
    small.trained(ROWS, True, output_dir=str(several), save_total_limit=3, max_steps=4)
    assert steps_in(several) == [2, 3, 4]


def test_a_marker_that_cannot_be_deleted_ends_no_run(tmp_path, monkeypatch):
    def refuse(file, **options):
        raise PermissionError(file)

    compatfix.apply(strict=True)
    monkeypatch.setattr(Path, "unlink", refuse)
    saving = {"save_strategy": "steps", "save_steps": 1, "max_steps": 2}
    training.trainer_for(models.llama(), ROWS, output_dir=str(tmp_path), **saving).train()
    assert [verdict(tmp_path / f"checkpoint-{step}") for step in (1, 2)] == [checkpoint.WHOLE] * 2
