"""A recording saves nothing, uploads nothing and starts no tracker. A local server stands in for every service."""

import http.server
import os
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest

pytestmark = pytest.mark.on(transformers=("4.38.0",))

MAKING = """
import os, accelerate, safetensors.torch, torch, transformers, compatfix
from compatfix.probes.kit import data, folders, models, training
model = models.llama()
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=folders.byte_level_tokenizer()[0], pad_token="<s>")
"""
LOOP = """
accelerator = accelerate.Accelerator(cpu=True)
model, optimizer = accelerator.prepare(model, torch.optim.SGD([w for w in model.parameters() if w.requires_grad], 0.1))
for row in data.tokens(9):
    accelerator.backward(model(**data.collate([row])).loss)
    optimizer.step()
    model.save_pretrained("trained")
    accelerator.save_state("trained")
    accelerator.save_model(model, "trained")
    accelerator.save(model.state_dict(), "trained/weights.pt")
"""
SAVING = """
import huggingface_hub
compatfix.apply(exclude=["watch"])
model.lm_head.weight.data.fill_(0.5)
features = transformers.Wav2Vec2FeatureExtractor()
for folder in ("trained", "new/model"):
    for thing in (model, model.config, model.generation_config, features):
        thing.save_pretrained(folder)
    model.save_pretrained(save_directory=folder, push_to_hub=True, repo_id="me/model")
    training.trainer_for(model, None).save_model(folder)
    torch.save(model.state_dict(), f"{folder}/weights.pt")
    assert torch.load(f"{folder}/weights.pt")["lm_head.weight"].eq(0.5).all()
    assert transformers.AutoModelForCausalLM.from_pretrained(folder).lm_head.weight.eq(0.5).all()
assert transformers.AutoTokenizer.from_pretrained("trained").pad_token == "<unk>"  # the real folder's
tokenizer.save_pretrained("trained")
assert transformers.AutoTokenizer.from_pretrained("trained").pad_token == "<s>"
safetensors.torch.save_file({"a": torch.ones(1)}, "trained/model.safetensors")
for thing in (model, model.config, tokenizer, features):
    thing.push_to_hub("me/model")
repository = huggingface_hub.HfApi().create_repo("me/model", exist_ok=True).repo_id
huggingface_hub.upload_folder(repo_id=repository, folder_path="trained")
"""
ADAPTERS = """
import peft
model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], r=3, init_lora_weights=False))
for folder in ("trained", "new"):
    model.save_pretrained(folder)
    assert peft.PeftModel.from_pretrained(models.llama(), folder).peft_config["default"].r == 3
model.push_to_hub("me/adapter")
"""
SENTENCES = """
from sentence_transformers import SentenceTransformer
models.bert("Model").save_pretrained("encoder"), tokenizer.save_pretrained("encoder")
SentenceTransformer("encoder").save_pretrained("trained")
assert len(SentenceTransformer("trained")) == 2
"""
TRACKERS = """
import os, comet_ml, mlflow, wandb
wandb.init(project="p", mode="online").log({"loss": 1})
mlflow.set_tracking_uri(os.environ["HF_ENDPOINT"])
with mlflow.start_run():
    mlflow.log_metric("loss", 1)
mlflow.MlflowClient(os.environ["HF_ENDPOINT"]).create_experiment("e")
comet_ml.Experiment("key").log_metric("loss", 1)
comet_ml.start("key", online=True).log_metric("loss", 1)
"""


@contextmanager
def server():
    """Gives the variables that send every client here, and the list of what was asked."""
    asked = []

    class Refuses(http.server.BaseHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.requestline)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Refuses) as listening:
        threading.Thread(target=listening.serve_forever, daemon=True).start()
        names = ("HF_ENDPOINT", "WANDB_BASE_URL", "COMET_URL_OVERRIDE", "https_proxy", "HTTPS_PROXY")
        quiet = dict.fromkeys(("WANDB_ERROR_REPORTING", "COMET_ERROR_TRACKING_ENABLE"), "false")
        address = dict.fromkeys(names, f"http://127.0.0.1:{listening.server_port}")
        yield {**address, **quiet, "DO_NOT_TRACK": "true", "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"}, asked
        listening.shutdown()


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def recorded(script, tmp_path):
    """The finished command. It must have left its folder as it was, and sent the server nothing."""
    work = tmp_path / "work"
    work.mkdir(exist_ok=True)
    before = contents(work)
    command = [sys.executable, "-m", "compatfix", "run", "--record", str(tmp_path / "a.json"), "-c", script]
    with server() as (variables, asked):
        done = subprocess.run(command, cwd=work, env={**os.environ, **variables}, capture_output=True, text=True)
    writes = [one for one in asked if not one.startswith("GET /api/models/")]  # a model card looks its base up
    assert (writes, contents(work)) == ([], before), done.stderr
    return done


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(SAVING, id="transformers"),
        pytest.param(ADAPTERS, id="peft", marks=pytest.mark.on(peft=())),
        pytest.param(SENTENCES, id="sentence-transformers", marks=pytest.mark.on(sentence_transformers=())),
    ],
)
def test_a_script_loads_what_it_saved_and_the_users_files_stay(script, tmp_path):
    import transformers

    from compatfix.probes.kit import folders, models

    trained = tmp_path / "work" / "trained"
    models.llama().save_pretrained(trained)
    core = folders.byte_level_tokenizer()[0]
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<unk>").save_pretrained(trained)
    (trained / "weights.pt").write_bytes(b"trained")
    done = recorded(MAKING + script + LOOP, tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.on(wandb=(), mlflow_skinny=(), comet_ml=())
def test_a_tracker_that_the_script_starts_itself_is_off(tmp_path):
    messages = recorded(TRACKERS, tmp_path).stderr
    assert "was not written" in messages and "Traceback" not in messages
