"""Recordings of programs that do not use Trainer: inference, plain loops, Lightning and pytest."""

import json
import os
import signal
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers

from compatfix.comparing.answers import compare
from compatfix.probes.kit import folders, models

pytestmark = pytest.mark.on(transformers=("5.27.1",), uv=())
START = """\
import os, sys, torch, transformers
options = set(os.environ.get("OPTIONS", "").split())
tokenizer = transformers.AutoTokenizer.from_pretrained(os.environ["FOLDER"])
dtype = {} if "no-dtype" in options else {"torch_dtype": torch.float32}
model = transformers.AutoModelForCausalLM.from_pretrained(os.environ["FOLDER"], **dtype)
"""
INFERENCE = f"""{START}\
if "chat" in options:
    print(len(tokenizer.apply_chat_template([{{"role": "user", "content": "hello"}}])))
batch = tokenizer("hello " + ("there" if "text" in options else "world"), return_tensors="pt")
batch.pop("token_type_ids", None)
with torch.no_grad():
    model.model.norm.weight.mul_(1 + 1e-6 * ("noise" in options) + 0.01 * ("scaled" in options))
    model(**batch, output_hidden_states=True)
model.generation_config.repetition_penalty = 100.0 if "penalty" in options else 1.0
tokens = model.generate(**batch, max_new_tokens=40, min_new_tokens=40, do_sample="sample" in options)
print(tokenizer.decode(tokens[0]))
if "crash" in options:
    transformers.TrainingArguments("out", no_such_keyword=1)
transformers.pipeline("text-generation", model, tokenizer=tokenizer)("hello", max_new_tokens=4, do_sample=False)
"""
TIE = f"""{START}\
class WithoutIt(transformers.LlamaForCausalLM):
    generate = None
class Tie(transformers.LogitsProcessor):
    def __call__(self, ids, scores):
        scores[:, 7], scores[:, 8] = 50, 50 + float(os.environ["OPTIONS"])
        return scores
tokens = model.generate(torch.tensor([[5, 6]]), max_new_tokens=3, logits_processor=[Tie()])
print(tokenizer.decode(tokens[0]))
"""
LOOP = f"""{START}\
head = torch.nn.Parameter(torch.ones(3))
def optimizer():
    return torch.optim.AdamW([*model.parameters(), head], 2e-3 if "rate" in options else 1e-3)
def loss_of(ids):
    return model(input_ids=ids, labels=ids).loss * head.mean()
batches = [torch.arange(3, 11).roll(step)[None] for step in range(50)]
model.train()
if "lightning" in options:
    import lightning
    class Module(lightning.LightningModule):
        def training_step(self, ids, _):
            return loss_of(ids)
        def configure_optimizers(self):
            return optimizer()
    loader = torch.utils.data.DataLoader(batches, batch_size=None)
    lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False).fit(Module(), loader)
else:
    stepping = optimizer()
    for ids in batches:
        loss_of(ids).backward()
        stepping.step()
        stepping.zero_grad()
sys.exit(7)
"""


@cache
def checkpoint():
    core, folder = folders.byte_level_tokenizer()
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template)
    tokenizer.save_pretrained(folder)
    file = Path(folder, "tokenizer_config.json")
    file.write_text(json.dumps({**json.loads(file.read_text()), "tokenizer_class": "PreTrainedTokenizerFast"}))
    models.llama(vocab_size=len(tokenizer)).to(torch.bfloat16).save_pretrained(folder)
    return folder


def compatfix(folder, script, *words, options="", start=subprocess.run, name="program.py"):
    (folder / name).write_text(script)
    environment = {**os.environ, "FOLDER": checkpoint(), "OPTIONS": options}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    return start([sys.executable, "-m", "compatfix", *words], cwd=folder, env=environment, **pipes)


def recorded(folder, script, options="", status=0):
    file = folder / f"{len(os.listdir(folder))}.json"
    done = compatfix(folder, script, "run", "--record", file.name, "program.py", options=options)
    assert done.returncode == status, done.stderr
    return file


def test_each_change_is_found_in_its_stage_at_its_line(tmp_path):
    first = recorded(tmp_path, INFERENCE)
    same = compare(first, recorded(tmp_path, f"# every line has moved\n{INFERENCE}", "noise"))
    assert (same.found, same.calls, same.remarks) == (None, 7, ())
    for options, stage, line, text in (
        ("text", "data", 8, "'Ġworld'"),
        ("scaled", "outputs", 12, "of model() differs by"),
        ("penalty", "generation", 14, "differs at token"),
    ):
        answer = compare(first, recorded(tmp_path, INFERENCE, options))
        assert (answer.found.stage, answer.found.place) == (stage, f"program.py:{line}") and text in answer.found.what
    assert answer.causes[0].restore == "repetition_penalty=1.0"
    crashed = compare(first, recorded(tmp_path, INFERENCE, "crash", status=1))
    assert (crashed.found.stage, crashed.calls) == ("crash", 5) and "no_such_keyword" in crashed.error


@pytest.mark.parametrize(
    ("options", "status", "texts"),
    [
        ("", 0, ["The same for 7 calls."]),
        ("no-dtype", 1, ["weights: program.py:5: the model is bfloat16 in A and float32 in B", 'dtype="bfloat16"']),
        ("chat", 1, ["data: program.py:7:", "of type dict in A and list in B", "return_dict=True"]),
        ("sample", 2, ["program.py:14", "samples without a seed"]),
    ],
    ids=["float32", "no dtype", "chat template", "no seed"],
)
def test_try_with_transformers_4(options, status, texts, tmp_path):
    done = compatfix(tmp_path, INFERENCE, "try", "transformers==4.57.6", "--", "program.py", options=options)
    said = " ".join((done.stderr if status == 2 else done.stdout).split())
    assert done.returncode == status and all(text in said for text in texts), done.stdout + done.stderr


def test_a_near_tie_is_no_difference_and_a_clear_lead_is(tmp_path):
    behind, ahead, far_behind = (recorded(tmp_path, TIE, lead) for lead in ("-1e-5", "1e-5", "-1"))
    answer = compare(behind, ahead)
    assert answer.found is None and "near tie" in answer.remarks[0]
    assert compare(far_behind, ahead).found.stage == "generation"


@pytest.mark.parametrize("loop", ["plain", pytest.param("lightning", marks=pytest.mark.on(lightning=()))])
def test_any_loop_stops_after_three_steps_and_shows_its_learning_rate(loop, tmp_path):
    first = recorded(tmp_path, LOOP, loop)
    assert compare(first, recorded(tmp_path, LOOP, "plain"))[:2] == (None, 3)
    answer = compare(first, recorded(tmp_path, LOOP, f"{loop} rate"))
    assert (answer.found.stage, answer.found.step, answer.causes[0].name) == ("update", 1, "optimizer.lr")


def test_pytest_goes_on_after_a_test_that_trains(tmp_path):
    tests = f"""{START}
def test_training():
    stepping = torch.optim.SGD(model.parameters(), 0.0)
    for _ in range(5):
        model.train()(torch.tensor([[3, 4]])).logits.sum().backward()
        stepping.step()
def test_tokens():
    tokenizer(*options)
"""
    for text in ("hello", "world"):
        words = ("run", "--record", f"{text}.json", "-m", "pytest", "test_it.py")
        assert compatfix(tmp_path, tests, *words, options=text, name="test_it.py").returncode == 0
    answer = compare(tmp_path / "hello.json", tmp_path / "world.json")
    assert (answer.steps, answer.found.place) == (3, "test_it.py:13")


def test_ctrl_c_leaves_a_record_of_bounded_size(tmp_path):
    script = f"{START}for turn in range(10**9):\n    tokenizer('hello')\n    if turn == 999: print(flush=True)\n"
    with compatfix(tmp_path, script, "run", "--record", "a.json", "program.py", start=subprocess.Popen) as child:
        child.stdout.readline()
        os.killpg(child.pid, signal.SIGINT)
        child.communicate(timeout=60)
    answer = compare(tmp_path / "a.json", tmp_path / "a.json")
    assert (child.returncode, answer.found, answer.calls) == (130, None, 17)
