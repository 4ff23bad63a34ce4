"""Doctor's answer about real runs of this release, held against what those runs did."""

import contextlib
import copy
import io
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

import compatfix
from compatfix import cli
from compatfix.probes.kit import data, models, ranks, training

SAVING = {"save_strategy": "steps", "save_steps": 1, "save_only_model": True}
MODELS = {
    "llama": (models.llama, lambda: data.tokens(16, prompt=1), training.next_token),
    "gpt2": (models.gpt2, lambda: data.tokens(16, prompt=1), training.next_token),
    "bert": (lambda: models.bert("ForSequenceClassification"), lambda: data.classes(16), training.same_position),
    "llama classifier": (
        lambda: models.llama("ForSequenceClassification"),
        lambda: data.classes(16),
        training.same_position,
    ),
}


def doctor(*words):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        status = cli.main(["doctor", "--json", *map(str, words)])
    assert status in (0, 1)
    return status, json.loads(out.getvalue())


def concerns(folder):
    status, report = doctor(folder)
    assert status == any(one["verdict"] == "hit" for one in report["concerns"])
    return {one["id"]: one for one in report["concerns"]}


def verdict(folder, fix_id):
    return concerns(folder).get(fix_id, {}).get("verdict")


def factors(concern):
    """The gradient's and the log's, as doctor words them."""
    if concern is None or concern["verdict"] != "hit":
        return [1, 1]
    words = re.search(r"gradient was (.+) and the logged loss (.+?)\.(?: |$)", concern["why"]).groups()
    return [
        1 if one == "right" else float(one[1:]) if one[0] == "x" else 1 / float(one[2:].split()[0]) for one in words
    ]


def measured(name, folder, windows, **options):
    """The first step's gradient and logged loss, as multiples of plain PyTorch's on the rows that it saw."""
    build, rows, objective = MODELS[name]
    model, rows = build(), rows()
    twin = copy.deepcopy(model)
    (step,) = training.record(model, rows, output_dir=str(folder), max_steps=1, **SAVING, **options)
    loss = objective(twin, data.collate([rows[number] for seen in windows(step.rows) for number in seen]))
    loss.backward()
    return [float(step.gradient.norm() / training.gradient_of(twin.parameters()).norm()), step.loss / loss.item()]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("steps", [1, 4])
def test_the_factors_are_those_that_the_run_had(tmp_path, name, steps):
    seen = measured(name, tmp_path, lambda rows: [rows], gradient_accumulation_steps=steps)
    for folder in (tmp_path, tmp_path / "checkpoint-1"):
        assert factors(concerns(folder).get("gradient-accumulation")) == pytest.approx(seen, rel=0.01)


@pytest.mark.on(transformers=("4.46.3", None))
@pytest.mark.parametrize("name", ["llama", "llama classifier"])
def test_the_factors_on_two_ranks(tmp_path, name):
    options = {"gradient_accumulation_steps": 2, "average_tokens_across_devices": True}
    seen = ranks.on_two_ranks(lambda: measured(name, tmp_path, ranks.from_both, **options))
    assert factors(concerns(tmp_path).get("gradient-accumulation")) == pytest.approx(seen, rel=0.01)
    assert doctor(tmp_path)[1]["run"]["ranks"] == 2


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_a_mended_run_is_not_hit(tmp_path, name):
    compatfix.apply()
    assert measured(name, tmp_path, lambda rows: [rows], gradient_accumulation_steps=4) == pytest.approx(
        [1, 1], rel=0.01
    )
    assert doctor(tmp_path)[0] == 0 and "gradient-accumulation" not in concerns(tmp_path)


def train(folder, model=None, resume=None, **options):
    options = {"save_strategy": "steps", "save_steps": 3, "max_steps": 6, "learning_rate": 0.02, **options}
    rows = data.tokens(8)
    trainer = training.trainer_for(
        model or models.llama(), rows, parts={"eval_dataset": rows[:2]}, output_dir=str(folder), **options
    )
    trainer.train(resume_from_checkpoint=resume and training.without_rng_state(str(folder / resume)))
    trainer.save_model()
    trainer.save_state()
    return trainer


def test_the_versions_are_the_runs_and_no_token_is_printed(tmp_path):
    train(tmp_path, hub_token="not-a-real-token").create_model_card()
    script = "import sys; from compatfix import cli; cli.main(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    for words in (["--json"], ["--all"]):
        done = subprocess.run(
            [sys.executable, "-c", script, "doctor", str(tmp_path), *words], capture_output=True, text=True
        )
        assert done.returncode == 0 and transformers.__version__ in done.stdout
        assert "not-a-real-token" not in done.stdout + done.stderr
    assert doctor("-r", tmp_path / "README.md")[1]["packages"]["transformers"] == transformers.__version__


def test_the_arguments_alone_bracket_the_release(tmp_path):
    from compatfix.doctor.folders import folder, run

    train(tmp_path / "run")
    (tmp_path / "alone").mkdir()
    shutil.copy(tmp_path / "run" / "training_args.bin", tmp_path / "alone")
    (found,) = run.parts(folder.read(str(tmp_path / "alone")), {})
    assert transformers.__version__ in found.releases and len(found.releases) < 20


def test_a_resume_is_seen_in_the_log(tmp_path):
    from compatfix.doctor.folders.history import History

    train(tmp_path, models.mixtral())
    assert History(json.loads((tmp_path / "trainer_state.json").read_text())).resumed_at == 0
    assert not [one for one in concerns(tmp_path) if one.startswith("resume")]
    train(tmp_path, models.mixtral(), resume="checkpoint-3")
    assert History(json.loads((tmp_path / "trainer_state.json").read_text())).resumed_at == 3
    assert verdict(tmp_path, "resume-weights") == ("hit" if transformers.__version__.startswith("5") else None)


def test_a_part_without_compatfix_is_not_vouched_for(tmp_path):
    train(tmp_path, models.bert("ForMaskedLM"), gradient_accumulation_steps=2)
    compatfix.apply()
    train(tmp_path, models.bert("ForMaskedLM"), resume="checkpoint-3", gradient_accumulation_steps=2)
    assert verdict(tmp_path, "gradient-accumulation") == "may have"


@pytest.mark.on(transformers=("4.47.0", None))
@pytest.mark.parametrize("best", [3, 4])
def test_the_best_checkpoint(tmp_path, best):
    class Scored(transformers.Trainer):
        def evaluate(self, *args, **kwargs):
            metrics = {"eval_loss": abs(self.state.global_step - best)}
            self.log(dict(metrics))
            return metrics

    options = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "max_steps": 9}
    state = train(tmp_path, cls=Scored, **options).state
    missed = Path(state.best_model_checkpoint or "").name != "checkpoint-3"
    assert verdict(tmp_path, "best-checkpoint") == ("hit" if missed else None)


@pytest.mark.on(peft=(None, None))
def test_an_adapter_takes_its_model_from_the_base(tmp_path):
    import peft

    models.llama().save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    train(tmp_path / "run", peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM")))
    report = doctor(tmp_path / "run" / "checkpoint-3")[1]
    assert (report["run"]["architecture"], report["packages"]["peft"]) == ("LlamaForCausalLM", peft.__version__)


@pytest.mark.on(transformers=("4.57.0", None))
def test_what_the_real_tools_print_is_read(tmp_path):
    programs = {"env": ["-m", "accelerate.commands.env"], "collect_env": ["-m", "torch.utils.collect_env"]}
    for name, words in programs.items():
        (tmp_path / name).write_bytes(subprocess.run([sys.executable, *words], capture_output=True, check=True).stdout)
        assert doctor("-r", tmp_path / name)[1]["packages"]["torch"] == sys.modules["torch"].__version__


@pytest.mark.on(transformers=("5.27.1", None))
def test_a_probe_of_two_ranks_needs_no_fork():
    from compatfix.core import catalogue
    from compatfix.doctor import verification

    tasks = [verification.Task.of(catalogue.load("eval-loss-ranks"), mode) for mode in ("unpatched", "patched")]
    assert [result.verdict for result in verification.run(tasks, fork=False)] == ["broken", "fine"]
