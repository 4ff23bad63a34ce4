"""doctor RUN_FOLDER on folders that are put together here. tests/stack/test_doctor_runs.py has real runs."""

import argparse
import io
import json
import os
import pickle
import zipfile

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from compatfix.core import catalogue
from compatfix.core.releases import RELEASES
from compatfix.doctor.circumstances import CIRCUMSTANCES
from compatfix.doctor.folders import pickled, releases
from compatfix.source.files import BadInput

OPTIONS = {"gradient_accumulation_steps": 4, "optim": "adamw_torch", "hub_token": "not-a-real-token"}
STATE = {"global_step": 2, "max_steps": 2, "epoch": 0.5, "num_train_epochs": 1, "log_history": []}
reusing_files = settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])


def zipped(content):
    """As torch.save writes it."""
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        # Without today's date, so that each pytest worker gives a case with these bytes the same name.
        archive.writestr(zipfile.ZipInfo("training_args/data.pkl"), content, zipfile.ZIP_DEFLATED)
    return data.getvalue()


def recorded(**part):
    part = {"packages": {"transformers": "4.47.0"}, **part}
    return {"compatfix.json": {"schema": 1, "mended": part.get("mended", []), "parts": [part]}}


@pytest.fixture
def make(tmp_path):
    def run(version="4.47.0", model="LlamaForCausalLM", ranks=1, files=(), folder=tmp_path, **options):
        state = argparse.Namespace(num_processes=ranks)
        arguments = argparse.Namespace(**{**OPTIONS, "distributed_state": state, **options})
        folder.mkdir(exist_ok=True)
        (folder / "training_args.bin").write_bytes(zipped(pickle.dumps(arguments, 2)))
        config = {"architectures": [model], "transformers_version": version}
        for name, content in {"config.json": config, "trainer_state.json": STATE, **dict(files)}.items():
            (folder / name).write_text(json.dumps(content))

    return run


@pytest.fixture
def ask(command, tmp_path):
    def run(*words):
        status, out, errors = command("doctor", tmp_path, "--json", *words)
        assert status == command("doctor", tmp_path, *words)[0] != 2, errors
        assert "not-a-real-token" not in out
        return status, {one["id"]: one for one in json.loads(out)["concerns"]}

    return run


def test_every_condition_is_made_of_known_circumstances_and_all_are_used():
    assert all(fix.bites_if for fix in catalogue.records().values())
    used = {name for fix in catalogue.records().values() for way in fix.bites_if for name in way}
    assert used == CIRCUMSTANCES.keys() - {"unknown"}


def test_the_facts_reach_the_newest_release():
    assert releases.is_upstream("LlamaForCausalLM") and not releases.is_upstream("Llama")
    assert releases.losses(RELEASES["transformers"][-1], "LlamaForCausalLM") == {releases.COUNTED}


@pytest.mark.parametrize(
    ("run", "fix_id", "verdict", "action"),
    [
        ({"model": "LlamaForSequenceClassification"}, "gradient-accumulation", "hit", "reread the logs"),
        ({}, "gradient-accumulation", "hit", "retrain"),
        ({"version": "5.27.1", "model": "BertForTokenClassification"}, "gradient-accumulation", "hit", "retrain"),
        ({"optim": "sgd"}, "gradient-accumulation", "hit", "retrain"),
        ({"gradient_accumulation_steps": 1}, "gradient-accumulation", None, None),
        ({"version": "4.49.0"}, "gradient-accumulation", None, None),
        ({"version": "4.45.2"}, "gradient-accumulation", "may have", None),
        ({"version": "4.49.0", "model": "MineForCausalLM"}, "gradient-accumulation", "may have", None),
        ({"deepspeed": "zero2.json"}, "gradient-accumulation", "may have", None),
        ({"version": "4.46.2", "ranks": 2}, "ddp-last-batch-sync", "hit", "retrain"),
        ({"version": "4.46.2"}, "ddp-last-batch-sync", None, None),
        ({"version": "4.57.6", "model": "VisionEncoderDecoderModel"}, "labels-shifted-twice", "hit", "retrain"),
        ({"version": "4.57.6"}, "labels-shifted-twice", None, None),
        ({"lr_scheduler_type": "inverse_sqrt", "lr_scheduler_kwargs": {"a": 1}}, "scheduler-options", "hit", "retrain"),
        ({"version": "4.45.2", "data_seed": 3}, "data-seed", "may have", None),
    ],
)
def test_verdicts(make, ask, run, fix_id, verdict, action):
    make(**run)
    status, concerns = ask()
    found = concerns.get(fix_id, {})
    assert (found.get("verdict"), found.get("action")) == (verdict, action)
    assert status == any(one["verdict"] == "hit" for one in concerns.values())
    assert not [one for one in concerns.values() if one["severity"] in ("crash", "waste")]


def test_a_version_that_the_folder_lacks_is_settled_with_r(make, ask, tmp_path):
    make("4.45.2", data_seed=3)
    (tmp_path / "freeze.txt").write_text("accelerate==0.34.2\ntransformers==5.27.1")
    assert ask("-r", tmp_path / "freeze.txt")[1]["data-seed"]["verdict"] == "hit"


@pytest.mark.parametrize(
    ("record", "verdict"),
    [
        ({"mended": ["gradient-accumulation"]}, None),
        ({"applied": ["gradient-accumulation"], "last_step": 2}, None),
        ({"applied": [], "last_step": 2}, "hit"),
        ({"aside": ["gradient-accumulation"]}, "may have"),
        ({"applied": ["gradient-accumulation"], "last_step": 1}, "hit"),  # it went on without compatfix
    ],
)
def test_the_record(make, ask, record, verdict):
    make(files=recorded(**record))
    assert ask()[1].get("gradient-accumulation", {}).get("verdict") == verdict


def test_a_crash_concerns_only_a_run_that_is_still_to_be_resumed(make, ask, tmp_path):
    make("4.46.3", folder=tmp_path / "checkpoint-2", files={"trainer_state.json": {**STATE, "max_steps": 9}})
    assert ask()[1]["resume-rng-state"]["verdict"] == "may have"


def test_only_the_last_whole_checkpoint_is_opened(make, ask, tmp_path):
    make(folder=tmp_path / "checkpoint-10")
    for name in ("checkpoint-9", "checkpoint-11"):
        (tmp_path / name).mkdir()
    (tmp_path / "checkpoint-9" / "trainer_state.json").write_text("damaged")
    assert ask()[0] == 1


def test_the_card_stands_in_for_the_arguments(ask, tmp_path):
    card = "- train_batch_size: 2\n- gradient_accumulation_steps: 8\n\n### Framework versions\n\n- Transformers 5.3.0"
    (tmp_path / "README.md").write_bytes(card.replace("\n", "\r\n").encode("utf-16"))
    (tmp_path / "training_args.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "config.json").write_text('{"architectures": ["LlamaForCausalLM"]}', encoding="utf-8-sig")
    assert "1/8 of its size" in ask()[1]["gradient-accumulation"]["why"]


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
def test_nothing_in_the_pickle_is_run(make, ask, tmp_path, protocol):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    make()
    content = pickle.dumps(argparse.Namespace(**OPTIONS, trap=Trap(), more={(1, 2): {3}, "b": b"c"}), protocol)
    (tmp_path / "training_args.bin").write_bytes(content)
    assert ask()[0] == 1 and not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("training_args.bin", zipped(bytes(50 * 2**20)), "larger than the limit of 1 MiB"),
        ("training_args.bin", b"PK not-a-real-token", "it is damaged"),
        ("training_args.bin", b"", "it is damaged"),
        ("training_args.bin", b"\x80\x04\x8e" + b"\xff" * 7 + b"\x00", "it is damaged"),
        ("config.json", b"{", "config.json:1: not valid JSON"),
        ("trainer_state.json", b"[]", "not a JSON object"),
        ("compatfix.json", b'{"schema": 99}', "needs a newer compatfix"),
    ],
    ids=lambda value: str(value[:20]),
)
def test_a_bad_file_is_named(make, command, tmp_path, name, content, message):
    make()
    (tmp_path / name).write_bytes(content)
    status, out, errors = command("doctor", tmp_path)
    assert (status, out) == (2, "") and message in errors and "not-a-real-token" not in errors


@given(st.integers(0, 150), st.binary(max_size=3))
def test_a_damaged_pickle_is_read_or_refused(place, patch):
    content = pickle.dumps(argparse.Namespace(**OPTIONS), 2)
    try:
        found = pickled.arguments(content[:place] + patch + content[place + 1 :], "a.bin")
    except BadInput as error:
        assert "it is damaged" in str(error)
    else:
        assert "gradient_accumulation_steps" in found.attributes


ODD = st.sampled_from([None, True, -1, 0, 1, 0.5, 10**400, float("nan"), "", "x\x1b", [], [[]], ["x"], {}, {"a": {}}])
KEYS = {
    "options": "gradient_accumulation_steps optim distributed_state _n_gpu metric_for_best_model save_strategy "
    "load_best_model_at_end lr_scheduler_type accelerator_config gradient_checkpointing_kwargs data_seed",
    "config.json": "architectures transformers_version model_type text_config rope_parameters vocab_size auto_map",
    "trainer_state.json": "global_step max_steps epoch num_train_epochs log_history save_steps best_model_checkpoint",
    "adapter_config.json": "task_type peft_version auto_mapping modules_to_save base_model_name_or_path",
    "compatfix.json": "first_step last_step resumed ranks architecture gradient_accumulation_steps gpus_in_process",
}


@reusing_files
@given(
    st.fixed_dictionaries({name: st.dictionaries(st.sampled_from(keys.split()), ODD) for name, keys in KEYS.items()})
)
def test_values_of_any_type_give_an_answer(make, command, tmp_path, files):
    options = files.pop("options")
    files.update(recorded(**files["compatfix.json"]))
    make(files=files, **options)
    status, out, _ = command("doctor", tmp_path)
    assert status in (0, 1) and out.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("name", "content"),
    [("trainer_state.json", b""), ("trainer_state.json", b'{\n  "epoch": 1'), ("optimizer.pt", zipped(b"1")[:40])],
)
def test_a_cut_checkpoint_is_named_and_the_rest_answers(make, ask, command, tmp_path, name, content):
    make(folder=tmp_path / "checkpoint-4")
    (tmp_path / "checkpoint-4" / name).write_bytes(content)
    for folder in (tmp_path, tmp_path / "checkpoint-4"):
        status, out, _ = command("doctor", folder)
        assert status == 1 and f"checkpoint-4 is damaged: its {name} is truncated" in out
    make(folder=tmp_path / "checkpoint-2")
    out = " ".join(command("doctor", tmp_path)[1].split())
    assert "checkpoint-4 is damaged" in out and "step 2" in out
    assert ask()[1]["gradient-accumulation"]["verdict"] == "hit"


def test_a_record_that_lies_only_in_a_checkpoint_vouches_for_the_steps_after_it(make, ask, tmp_path):
    make(folder=tmp_path / "checkpoint-2", files=recorded(applied=["gradient-accumulation"], last_step=2))
    (tmp_path / "trainer_state.json").write_text(json.dumps({**STATE, "global_step": 3}))
    assert "gradient-accumulation" not in ask()[1]


def test_a_saved_model_does_not_hide_the_checkpoints_of_a_later_run(make, ask, tmp_path):
    make(files=recorded(applied=["gradient-accumulation"], last_step=1))
    (tmp_path / "trainer_state.json").unlink()
    make(folder=tmp_path / "checkpoint-2", files=recorded(applied=[], last_step=2))
    assert ask()[1]["gradient-accumulation"]["verdict"] == "hit"


@pytest.mark.parametrize(
    ("module", "name", "value"), [("transformers", "STEPS", "steps"), ("accelerate", "FSDP", "FSDP")]
)
def test_an_enum_that_was_pickled_by_its_name(module, name, value):
    member = f"c__builtin__\ngetattr\n(c{module}.utils\nKind\nV{name}\ntR"
    found = pickled.arguments(f"(Vgradient_accumulation_steps\nI1\nVkind\n{member}d.".encode(), "a.bin")
    assert pickled.plain(found.attributes["kind"]) == value


@pytest.mark.parametrize(("losses", "action"), [([1, 2, 3, 4], "load another checkpoint"), ([1, 4, 3, 2], "nothing")])
@pytest.mark.parametrize("folder", ["", "checkpoint-4"])
def test_a_best_step_without_a_checkpoint_is_a_hit(make, command, tmp_path, losses, action, folder):
    log = [{"step": step, "eval_loss": loss} for step, loss in enumerate(losses, 1)]
    state = {"global_step": 4, "max_steps": 4, "save_steps": 2, "best_global_step": 1, "log_history": log}
    options = {"load_best_model_at_end": True, "save_strategy": "steps"}
    make("5.27.1", folder=tmp_path / "checkpoint-4", files={"trainer_state.json": state}, **options)
    found = json.loads(command("doctor", tmp_path / folder, "--json")[1])["concerns"]
    assert [(one["verdict"], one["action"]) for one in found if one["id"] == "best-checkpoint"] == [("hit", action)]


@pytest.mark.parametrize(
    ("options", "advised"), [({}, True), ({"temperature": 1.0}, False), ({"deepspeed": "a"}, False)]
)
def test_the_check_is_advised_only_where_it_can_answer(make, ask, options, advised):
    make("4.49.0", "MineForCausalLM", **options)
    assert ("--check" in ask()[1]["gradient-accumulation"]["advice"]) == advised
