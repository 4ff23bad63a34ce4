"""compatfix.json, as real runs write it."""

import getpass
import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers

import compatfix
from compatfix.comparing import reading
from compatfix.probes.kit import data, models, ranks, training

pytestmark = pytest.mark.on(transformers=("4.38.0",))
SAMPLE = Path(__file__).parents[2] / "core" / "records" / "schema-1.json"


def run(folder, resume=None, model=None, **options):
    saving = {"output_dir": str(folder), "save_strategy": "steps", "save_steps": 2, "max_steps": 4}
    options = {"gradient_accumulation_steps": 2, **saving, **options}
    trainer = training.trainer_for(model or models.bert("ForMaskedLM"), data.tokens(16, ragged=True), **options)
    trainer.train(resume and training.without_rng_state(str(folder / resume)))
    return trainer


def record_in(folder):
    return json.loads((folder / "compatfix.json").read_text())


def test_it_is_beside_all_that_is_saved_and_names_nothing_private(tmp_path):
    compatfix.apply(strict=True)
    run(tmp_path, hub_token="hf_secret", run_name="private-name").save_model(str(tmp_path / "final"))
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-2", "checkpoint-4", "final"]
    assert not list(tmp_path.rglob(".compatfix*"))
    for folder, step in (("checkpoint-2", 2), ("checkpoint-4", 4), ("final", 4)):
        record = record_in(tmp_path / folder)
        assert (record["schema"], record["compatfix"], record["warnings"]) == (1, compatfix.__version__, [])
        assert record["packages"]["transformers"] == transformers.__version__
        assert "gradient-accumulation" in record["mended"] and "resume-weights" not in record["mended"]
        assert [part["last_step"] for part in record["parts"]] == [step]
        private = ("/", "hf_secret", "private-name", f'"{socket.gethostname()}"', f'"{getpass.getuser()}"')
        assert not [one for one in private if one in json.dumps(record)]
    sample = json.loads(SAMPLE.read_text())
    assert set(record) >= set(sample) and set(record["parts"][0]) >= set(sample["parts"][0])


def test_a_resumed_run_keeps_the_earlier_parts_facts(tmp_path):
    compatfix.apply()
    run(tmp_path, model=models.bert("ForMaskedLM").bfloat16(), learning_rate=1e-6)
    compatfix.revert()
    compatfix.apply(exclude=["gradient-accumulation", "watch"])
    run(tmp_path, "checkpoint-4", max_steps=6)
    record = record_in(tmp_path / "checkpoint-6")
    assert [(part["first_step"], part["last_step"], part["resumed"]) for part in record["parts"]] == [
        (0, 4, False),
        (4, 6, True),
    ]
    assert ["gradient-accumulation" in part["mended"] for part in record["parts"]] == [True, False]
    assert "gradient-accumulation" in record["mended"] and "not change" in record["warnings"][0]


@pytest.mark.parametrize("earlier", [None, "{ cut off"])
def test_an_earlier_part_without_a_readable_record_is_marked_unknown(earlier, tmp_path):
    run(tmp_path, max_steps=2)
    if earlier:
        (tmp_path / "checkpoint-2" / "compatfix.json").write_text(earlier)
    compatfix.apply()
    run(tmp_path, "checkpoint-2")
    assert [part["compatfix"] for part in reading.read(tmp_path / "checkpoint-4" / "compatfix.json")["parts"]] == [
        None,
        compatfix.__version__,
    ]


def test_a_failure_to_write_it_fails_no_save(tmp_path, said):
    (tmp_path / "compatfix.json").mkdir()
    compatfix.apply()
    run(tmp_path).save_model()
    assert (tmp_path / "config.json").exists() and (tmp_path / "checkpoint-4" / "trainer_state.json").exists()
    assert len(said("could not be written")) == 1


@pytest.mark.parametrize("save", [os.mkdir, lambda path: Path(path).write_bytes(b"weights")])
def test_a_save_of_the_users_own_finds_its_path_free(save, tmp_path):
    compatfix.apply(strict=True)
    trainer = run(tmp_path, save_strategy="no", max_steps=1)
    trainer._save = lambda output_dir, **options: save(output_dir)
    trainer.save_model(str(tmp_path / "final"))
    assert (tmp_path / "final" / "compatfix.json").exists() == (save is os.mkdir)


def test_an_attempt_that_took_no_step_is_no_part(tmp_path):
    def too_large(module, inputs):
        if len(inputs[0]) > 2:
            raise RuntimeError("CUDA out of memory.")

    model = models.llama()
    model.lm_head.register_forward_pre_hook(too_large)
    compatfix.apply(strict=True)
    run(tmp_path, model=model, per_device_train_batch_size=4, auto_find_batch_size=True, max_steps=2)
    assert [part["last_step"] for part in record_in(tmp_path / "checkpoint-2")["parts"]] == [2]


@pytest.mark.parametrize("in_a_thread", [False, True])
def test_a_run_inside_another_keeps_its_own_facts(in_a_thread, tmp_path, said):
    def inner():
        run(tmp_path / "inner", model=models.llama().bfloat16(), learning_rate=1e-6, gradient_accumulation_steps=1)

    class Nests(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 1:
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(inner).result() if in_a_thread else inner()

    compatfix.apply()
    run(tmp_path / "outer", parts={"callbacks": [Nests()]})
    outer, nested = (record_in(tmp_path / name / "checkpoint-4")["parts"][0] for name in ("outer", "inner"))
    assert (outer["warnings"], outer["loss"]["over"]) == ([], "labels") and "Bert" in compatfix.status().plan
    assert "not change" in nested["warnings"][0] and "gradient-accumulation" not in nested["mended"]


@pytest.mark.on(transformers=("5.19.0",))
def test_a_fix_is_named_only_if_it_changed_a_number(tmp_path):
    def mended(rows):
        saving = {"output_dir": str(tmp_path), "save_strategy": "steps", "save_steps": 2, "max_steps": 2}
        model, cls = models.bert("ForMaskedLM"), type("InOrder", (transformers.Trainer,), {})
        model.accepts_loss_kwargs, cls._get_train_sampler = False, lambda *args: range(8)
        training.trainer_for(model, rows, cls, gradient_accumulation_steps=2, **saving).train()
        return record_in(tmp_path / "checkpoint-2")["mended"]

    compatfix.apply(strict=True)
    assert mended(data.tokens(8)) == []
    assert mended(data.tokens(4) + data.tokens(4, ragged=True)) == ["gradient-accumulation"]  # in the second step


def test_it_is_the_same_whatever_the_values_of_the_data_and_the_weights(tmp_path):
    def text(name, seed):
        model, generator = models.bert("ForSequenceClassification", num_labels=1), torch.Generator().manual_seed(seed)
        model.classifier.weight.data.normal_(generator=generator)
        ids, labels = torch.randint(4, 40, (4, 6), generator=generator), torch.rand(4, generator=generator)
        rows = [{"input_ids": one, "labels": label} for one, label in zip(ids, labels)]
        trainer = training.trainer_for(model, rows, per_device_train_batch_size=1, max_steps=3)
        trainer.train()
        trainer.save_model(str(tmp_path / name))
        return (tmp_path / name / "compatfix.json").read_text()

    compatfix.apply(strict=True)
    first = text("a", 1)
    assert first == text("b", 2)
    assert json.loads(first)["parts"][0]["trace"]["steps"][0]["data"]["input_ids"] == {"shapes": ["1x6"], "count": 6}


def test_it_holds_no_key_column_or_answer_length_of_the_users(tmp_path):
    model = models.llama(secret_threshold=7)
    model.heads = torch.nn.ModuleDict({"secret customer": torch.nn.Linear(1, 1, bias=False)})
    model.lm_head.register_forward_hook(lambda _, inputs, logits: logits * model.heads["secret customer"].weight)
    model.register_forward_pre_hook(
        lambda _, args, given: (args, {n: given[n] for n in rows[0] if "sec" not in n}), with_kwargs=True
    )
    optimizer = torch.optim.SGD([{"params": [*model.model.parameters(), model.lm_head.weight], "secret_id": 3}], 0.1)
    rows = [{**row, "secret_mask": torch.ones(2)} for row in data.tokens(4, prompt=3)]
    compatfix.apply()
    options = {"per_device_train_batch_size": 1, "max_steps": 3}
    trainer = training.trainer_for(model, rows, parts={"optimizers": (optimizer, None)}, **options)
    trainer.train()
    trainer.save_model(str(tmp_path))
    record = record_in(tmp_path)
    assert "secret customer" in compatfix.status().warnings[0] and record["warnings"][0].startswith("stale-optimizer")
    assert "secret" not in json.dumps(record) and record["parts"][0]["settings"]["config"]["hidden_size"] == 16
    assert record["parts"][0]["trace"]["steps"][0]["data"]["labels"] == {"shapes": ["1x10"]}


def test_a_resume_copies_nothing_private_from_a_record_of_1_3_0(tmp_path):
    run(tmp_path, max_steps=2)
    earlier = json.loads(SAMPLE.with_name("1.3.0.json").read_text())
    earlier["parts"][0]["settings"]["config"]["secret_threshold"] = 7
    earlier["parts"][0]["warnings"] = ["stale-optimizer: it lacks heads.secret", "secret has no value"]
    (tmp_path / "checkpoint-2" / "compatfix.json").write_text(json.dumps(earlier))
    compatfix.apply()
    run(tmp_path, "checkpoint-2")
    first = record_in(tmp_path / "checkpoint-4")["parts"][0]
    assert set(first["trace"]) == {"first_step", "sizes", "steps"} and len(first["warnings"]) == 2
    assert {name for step in first["trace"]["steps"] for name in step} == {"data", "rate"}
    text = (tmp_path / "checkpoint-4" / "compatfix.json").read_text()
    assert "digest" not in text and "secret" not in text and record_in(tmp_path / "checkpoint-2") == earlier


def test_the_variable_turns_it_off(tmp_path):
    os.environ["COMPATFIX_RECORD"] = "0"
    compatfix.apply()
    run(tmp_path).save_model()
    assert not list(tmp_path.rglob("compatfix.json"))


def test_only_the_saving_rank_writes_it(tmp_path):
    def save():
        trainer = run(tmp_path, save_strategy="no")
        trainer.save_model(str(tmp_path / f"rank{trainer.args.process_index}"))

    compatfix.apply()
    ranks.on_two_ranks(save)
    assert [path.parent.name for path in tmp_path.rglob("compatfix.json")] == ["rank0"]
    assert record_in(tmp_path / "rank0")["parts"][0]["ranks"] == 2
