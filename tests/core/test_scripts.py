"""doctor SCRIPT."""

import io
import json

import pytest

from tests.core.test_formats import SAVED, notebook

NEWEST = "transformers==5.27.1\naccelerate==1.16.0\ntrl==1.20.0\npeft==0.22.0"
SCRIPT = """import transformers as hf
from transformers import (
    AdamW,
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer as Base,
)

raise SystemExit("never run")


class Weighted(Base):
    def compute_loss(self, model, inputs, return_outputs=False):
        return self.tokenizer


tok = AutoTokenizer.from_pretrained("gpt2")
model = AutoModelForCausalLM.from_pretrained("gpt2", load_in_8bit=True)
common = {"warmup_ratio": 0.1}
args = hf.TrainingArguments(
    "out",
    evaluation_strategy="steps",
    **common,
)
Weighted(model, args, tokenizer=tok).train()
tok.encode_plus("é")
"""
FOUND = [
    ("AdamW", 3),
    ("compute_loss", 13),
    ("tokenizer", 14),
    ("load_in_8bit", 18),
    ("warmup_ratio", 19),
    ("evaluation_strategy", 22),
    ("tokenizer", 25),
    ("encode_plus", 26),
]


@pytest.fixture
def check(command, tmp_path):
    """Writes the files, and gives the status and the blockers of the one file, or of the folder."""

    def run(files, pins=NEWEST):
        files = files if isinstance(files, dict) else {"train.py": files}
        for name, content in {**files, "pins.txt": pins}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        path = tmp_path if len(files) > 1 else tmp_path / next(iter(files))
        status, out, errors = command("doctor", path, "--json", "-r", tmp_path / "pins.txt")
        assert status == command("doctor", path, "-r", tmp_path / "pins.txt")[0] != 2, errors
        return status, json.loads(out)["blockers"]

    return run


def places(blockers):
    return [(one["name"], one["line"]) for one in blockers]


@pytest.mark.parametrize("saved", [one for one in SAVED if one != "empty rows"])
def test_each_use_with_its_line_and_todays_spelling(check, saved):
    status, blockers = check(SAVED[saved](SCRIPT))
    assert (status, places(blockers)) == (0, FOUND)
    assert all(one["mended"] for one in blockers) and blockers[5]["instead"] == "eval_strategy"


def test_the_answer_is_for_the_stack(check):
    assert check(SCRIPT, "transformers==4.40.2") == (0, [])
    assert places(check(SCRIPT, "transformers>=4.40,<4.47")[1]) == [("compute_loss", 13)]


@pytest.mark.parametrize(
    ("code", "name", "mended"),
    [
        ("from transformers import GlueDataset", "GlueDataset", False),
        ("from transformers import *\nAdamW([])", "AdamW", True),
        ("import transformers\ntransformers.optimization.AdamW([])", "AdamW", True),
        ("from transformers.deepspeed import HfDeepSpeedConfig", "transformers.deepspeed", True),
        ("from accelerate import DistributedType\nDistributedType.TPU", "TPU", True),
        ("from transformers import TrainingArguments as A\nA(save_safetensors=False)", "save_safetensors", False),
        ("from transformers import TrainingArguments as A\nA(save_safetensors=True)", "save_safetensors", True),
        ("from transformers import *\nm = AutoModel.from_pretrained(a)\nm.config.num_beams = 4", "num_beams", True),
        ("import trl\ntrl.SFTTrainer(model, max_seq_length=8)", "max_seq_length", True),
        ("import trl\nclass Mine(trl.DPOTrainer):\n  def dpo_loss(self): ...", "dpo_loss", False),
        ("import transformers as t\nclass C(t.TrainerCallback):\n  def on_save(s, tokenizer): ...", "tokenizer", True),
        (
            "from transformers import *\nparser = HfArgumentParser((Mine, TrainingArguments))\n"
            "mine, args = parser.parse_args_into_dataclasses()\nprint(args.overwrite_output_dir)",
            "overwrite_output_dir",
            True,
        ),
    ],
)
def test_it_exits_1_if_one_is_not_mended(check, code, name, mended):
    status, (blocker,) = check(code)
    assert (status, blocker["name"], blocker["mended"]) == (int(not mended), name, mended)


def test_an_excluded_fix_mends_nothing(check, monkeypatch):
    monkeypatch.setenv("COMPATFIX_EXCLUDE", "old-transformers-names")
    assert check("from transformers import AdamW")[0] == 1


@pytest.mark.parametrize(
    "code",
    [
        "from torch.optim import AdamW\nAdamW([])  # from transformers import AdamW",
        "from lightning import Trainer\nTrainer(tokenizer=1)",
        "from .transformers import AdamW",
        "import transformers\ndef train(evaluation_strategy): ...\ntrain(evaluation_strategy=1)",
        "import transformers as t\nclass A(t.TrainingArguments):\n  no_cuda: bool = False\nA(no_cuda=True).no_cuda",
        "import transformers as t\nclass T(t.Trainer):\n  def __init__(s, tokenizer): ...\nT(tokenizer=1)",
        "import transformers as t\nclass T(t.Trainer):\n  def compute_loss(s, model, inputs, **more): ...",
        "import transformers as t\nclass T(t.Trainer):\n  def _get_train_sampler(self, dataset=None): ...",
        "try:\n  from transformers import AdamW\nexcept ImportError:\n  from torch.optim import AdamW\nAdamW([])",
        "import transformers as t\nif t.__version__ < '4.41':\n  t.TrainingArguments(evaluation_strategy='no')",
        "if is_transformers_lt_4_56:\n  from transformers import HybridCache",
        "class A(B): ...\nclass B(A): ...\na = b\nb = a\na(b).c",
    ],
)
def test_what_is_the_users_own_or_guarded_is_no_blocker(check, code):
    assert check(code) == (0, [])


@pytest.mark.parametrize(
    "around",
    [
        "try:\n  {}\nexcept ImportError:\n  print('pip install transformers')\n  sys.exit(1)",
        "try:\n  {}\nexcept KeyError:\n  pass",
        "if data_args.version_2_with_negative:\n  {}",
        "if do_conversion:\n  {}",
        "if hasattr(args, 'lm'):\n  {}",
    ],
)
def test_what_only_looks_like_a_guard_hides_nothing(check, around):
    assert check(around.format("from transformers import GlueDataset"))[0] == 1


def test_a_notebook(check):
    cells = ("!pip install \\\n  trl\n%time import os\nfrom transformers import AdamW", "%%bash\nls -l $(pwd)", "a b")
    _, (blocker,) = check({"train.ipynb": notebook("files = !ls", *cells)})
    assert (blocker["name"], blocker["cell"], blocker["line"]) == ("AdamW", 2, 4)


@pytest.mark.parametrize("cell", ["  {}\n  x = 1", "!ls\n{}\nprint('%d'\n  % 3)"])
def test_a_cell_that_ipython_runs_is_read(check, cell):
    assert check({"train.ipynb": notebook("x = 1", cell.format("from transformers import GlueDataset"))})[0] == 1


def test_a_folder_is_followed_across_files_but_not_into_an_environment(check):
    files = {
        "config.json": '{"model_type": "mine"}',
        "lib/base.py": "from transformers import Trainer\nclass Base(Trainer): ...",
        "main.py": "from lib.base import Base\n\nBase(tokenizer=1)",
        "python2.py": "print 'old'",
        "env/pyvenv.cfg": "",
        "env/lib/old.py": "from transformers import AdamW",
    }
    _, (blocker,) = check(files)
    assert blocker["file"].endswith("main.py") and places([blocker]) == [("tokenizer", 3)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.py", "import os\ndef (", "a.py:2: not valid Python"),
        ("a.py", "x = " + "(" * 5000, "a.py"),
        ("a.py", "#" * (2 * 2**20 + 1), "larger than the limit of 2 MiB"),
        ("a.ipynb", '{"cells": ', "not valid JSON"),
        ("a.ipynb", "[]", "not a notebook"),
        ("requirements.txt", "trl", "doctor -r"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_input_is_named(command, tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    status, out, errors = command("doctor", tmp_path / name)
    assert (status, out) == (2, "") and message in errors


def test_a_path_with_nothing_to_read(command, tmp_path):
    assert "neither Python code nor a run" in command("doctor", tmp_path)[2]
    assert "No such file" in command("doctor", tmp_path / "gone")[2]


MODEL = "from transformers import PreTrainedModel\nfrom .layers import Layer\nclass Mine(PreTrainedModel):\n  {}\n"
RESTORED, GONE = (f"def forward(self): self.{name}()" for name in ("get_extended_attention_mask", "prune_heads"))


def model_folder(member, **settings):
    config = {"model_type": "mine", "auto_map": {"AutoModel": "modeling.Mine"}, **settings}
    return {"config.json": json.dumps(config), "modeling.py": MODEL.format(member), "layers.py": "class Layer: ..."}


def test_a_script_brings_its_local_imports_and_the_model_that_it_trusts(check, command, tmp_path):
    files = {
        **{f"model/{name}": text for name, text in model_folder(GONE).items()},
        "helpers.py": "from transformers import AdamW",
        "unused.py": "from transformers import GlueDataset",
        "main.py": "import helpers\nA.from_pretrained('model', trust_remote_code=True)\n"
        "A.from_pretrained('org/name', trust_remote_code=True)",
    }
    check(files)
    status, out, _ = command("doctor", tmp_path / "main.py", "--json", "-r", tmp_path / "pins.txt")
    assert (status, places(json.loads(out)["blockers"])) == (1, [("AdamW", 1), ("prune_heads", 4)])
    assert ["main.py:3" in reason for reason in json.loads(out)["unread"]] == [True]


@pytest.mark.parametrize(("member", "status"), [("pass", 0), (RESTORED, 0), (GONE, 1)])
def test_a_models_folder_is_asked_about_its_code_and_its_settings(check, command, tmp_path, member, status):
    found, blockers = check(model_folder(member))
    assert (found, len(blockers)) == (status, int(member != "pass"))
    out = command("doctor", tmp_path, "-r", tmp_path / "pins.txt")[1]
    assert "loads as the same model" in out and ("No known blocker in 2 files" in out) == (not status)
    assert command("doctor", tmp_path, "--strict", "-r", tmp_path / "pins.txt")[0] == len(blockers)


def test_a_setting_that_is_lost_counts_beside_code_that_runs(check, command, tmp_path):
    rope = {"model_type": "llama", "rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}
    assert check(model_folder("pass", **rope), "transformers==4.46.3") == (1, [])
    assert "rope_theta" in command("doctor", tmp_path, "-r", tmp_path / "pins.txt")[1]


def test_versions_from_standard_input_serve_both_questions(check, command, tmp_path, monkeypatch):
    check(model_folder(GONE))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"transformers==4.57.6")))
    status, out, _ = command("doctor", tmp_path, "--json", "-r", "-")
    assert (status, json.loads(out)["blockers"], json.loads(out)["loading"]["on"]) == (0, [], "transformers 4.57.6")


def test_weights_make_a_folder_with_code_a_model(check, command, tmp_path):
    files = {"config.json": '{"model_type": "mine"}', "modeling.py": MODEL.format(GONE)}
    for more, is_model in (({}, False), ({"pytorch_model.bin": ""}, True)):
        assert check({**files, **more})[0] == 1
        assert ("loading" in json.loads(command("doctor", tmp_path, "--json")[1])) == is_model


def test_of_a_run_only_the_models_code_is_read(check):
    files = {"trainer_state.json": "{}", "train.py": "from transformers import GlueDataset"}
    assert places(check({**model_folder(RESTORED), **files})[1]) == [("get_extended_attention_mask", 4)]


def test_code_in_another_repository_is_not_called_fine(command, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "a", "auto_map": {"AutoModel": "org/name--modeling.A"}}')
    out = " ".join(command("doctor", tmp_path)[1].split())
    assert "could not read the code" in out and "in the repository org/name" in out and "No known blocker" not in out


def test_the_answer_fits_a_screen_and_all_lists_everything(check, command, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "110")
    gone = ["InputExample", "Conversation", "load_tool", "BeamSearchScorer", "SinkCache", "GlueDataset"]
    code = f"from transformers import {', '.join(gone)}\n{SCRIPT}"
    check({**{f"{number}.py": code for number in range(20)}, **{f"old{number}.py": "print 1" for number in range(9)}})
    monkeypatch.chdir(tmp_path)  # its own path would lengthen every line
    brief, whole = (command("doctor", ".", *more, "-r", "pins.txt")[1] for more in ((), ["--all"]))
    assert len(brief.splitlines()) <= 25 and "change in 120 places" in brief
    assert all(word in whole for word in (*gone, "encode_plus", "19.py", "old8.py"))


def test_modules_of_one_name_that_import_each_other_are_read_once(check):
    files = {f"part{number}/model.py": "from other.model import Base\nBase(tokenizer=1)" for number in range(12)}
    files["z/model.py"] = "from transformers import Trainer as Base"
    assert ("tokenizer", 2) in places(check(files)[1])
