"""Random sequences of what users do to a model and its folders, each run unpatched and then patched.

As long as the unpatched results are right, the patched ones must be the same: the outputs, the saved tensors and the
files that are left.
"""

import shutil
import tempfile
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from safetensors.torch import load_file

import compatfix
from compatfix.probes.kit import data, folders, models, training

from ..conftest import STACK

pytestmark = pytest.mark.on(peft=("0.17.0",), transformers=("4.52.0",))
DTYPES = st.sampled_from([torch.float32, torch.bfloat16])
TEXT = torch.arange(3, 9)[None]
ROWS = [{"input_ids": TEXT[0].roll(shift), "labels": TEXT[0].roll(shift)} for shift in range(8)]

if STACK["peft"]:
    import peft


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=TEXT).logits.float()


class World:
    """One user's model and folders. Each action returns whether its result is right."""

    def __init__(self, base):
        self.base, self.root, self.steps, self.words = base, Path(tempfile.mkdtemp()), 0, None

    def load(self, dtype):
        self.model = transformers.LlamaForCausalLM.from_pretrained(self.base, torch_dtype=dtype)
        self.dtype, self.words, self.is_merged = self.model.dtype, None, False

    @property
    def is_adapted(self):
        return isinstance(self.model, peft.PeftModel)

    def cast(self, dtype):
        self.model.to(dtype)
        self.dtype = dtype

    def resize(self, words):
        self.model.resize_token_embeddings(words, mean_resizing=False)
        self.words = words

    def rewrap_head(self):
        head, self.model.lm_head = self.model.lm_head, torch.nn.Linear(1, 1, bias=False)
        self.model.lm_head.weight = torch.nn.Parameter(head.weight.clone())

    def add_adapter(self, target, name):
        config = peft.LoraConfig(r=2, target_modules=[target], init_lora_weights=False)
        self.model, self.is_merged = peft.get_peft_model(self.model, config, name), False

    def merge_or_unmerge(self):
        self.model.unmerge_adapter() if self.is_merged else self.model.merge_adapter()
        self.is_merged = not self.is_merged

    def unload(self):
        self.model = self.model.unload().requires_grad_(True)
        vars(self.model).pop("peft_config", None)

    def save(self, name):
        self.model.save_pretrained(self.root / name)
        return self.loads_the_same(self.root / name)

    def loads_the_same(self, folder):
        if not self.is_adapted:
            return True
        base = transformers.LlamaForCausalLM.from_pretrained(self.base, torch_dtype=self.dtype)
        base.resize_token_embeddings(self.words, mean_resizing=False)
        folder = folder / self.model.active_adapter.removeprefix("default")
        again = peft.PeftModel.from_pretrained(base, folder)
        return torch.allclose(logits(again), logits(self.model), atol=1e-5 if self.dtype == torch.float32 else 2e-3)

    def train(self, limit, resume=None):
        self.steps = self.steps + 1 if resume else 2
        resume = str(self.checkpoints()[-1]) if resume == "by name" else resume
        options = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": limit, "max_steps": self.steps}
        training.trainer_for(self.model, ROWS, output_dir=str(self.root), learning_rate=0.01, **options).train(resume)
        last = self.root / f"checkpoint-{self.steps}"
        return last.is_dir() and self.loads_the_same(last)

    def checkpoints(self):
        return sorted(self.root.glob("checkpoint-*"), key=lambda one: int(one.name.partition("-")[2]))

    def prune(self, names):
        for name in names:
            (self.checkpoints()[-1] / name).unlink(missing_ok=True)

    def do(self, action, arguments):
        """The outputs, or None if it raised or is wrong; and the files, with the tensors of those that have any."""
        torch.manual_seed(0)
        try:
            outputs = logits(self.model) if getattr(self, action)(*arguments) is not False else None
        except (OSError, ValueError, RuntimeError, KeyError):
            outputs = None
        files = (one for one in self.root.rglob("*") if one.is_file())
        return outputs, {one.relative_to(self.root): tensors_in(one) for one in files}


def tensors_in(file):
    return {name: one.tolist() for name, one in load_file(file).items()} if file.suffix == ".safetensors" else None


class Sequences(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stock, self.done, self.is_right = World(self.base), [], False

    @initialize(dtype=st.none() | DTYPES)
    def begin(self, dtype):
        self.is_right = True
        self.do("load", dtype)

    def do(self, action, *arguments):
        if self.is_right:
            self.done.append((action, arguments, *self.stock.do(action, arguments)))
            self.is_right = self.done[-1][2] is not None

    @rule(action=st.sampled_from(["load", "cast"]), dtype=st.none() | DTYPES)
    def load_or_cast(self, action, dtype):
        self.do(action if dtype else "load", dtype)

    @precondition(lambda self: not self.stock.is_adapted)
    @rule(words=st.sampled_from([data.WORDS - 2, data.WORDS + 2, None]))
    def change_layers(self, words):
        self.do("resize", words) if words else self.do("rewrap_head")

    @precondition(lambda self: not self.stock.is_adapted)
    @rule(layer=st.sampled_from(["q_proj", "up_proj"]), name=st.sampled_from(["default", "sft"]))
    def add_adapter(self, layer, name):
        self.do("add_adapter", layer, name)

    @precondition(lambda self: self.stock.is_adapted)
    @rule(times=st.integers(0, 2), unloads=st.booleans())
    def merge_unmerge_unload(self, times, unloads):
        for action in ["merge_or_unmerge"] * times + ["unload"] * unloads:
            self.do(action)

    @rule(name=st.sampled_from(["final", "checkpoint-3"]))
    def save(self, name):
        self.do("save", name)

    @precondition(lambda self: not (self.stock.is_adapted and self.stock.is_merged))
    @rule(limit=st.sampled_from([None, 2]), resume=st.sampled_from([None, True, "by name"]))
    def train(self, limit, resume):
        self.do("train", limit, resume if self.stock.checkpoints() else None)

    @precondition(lambda self: self.stock.checkpoints())
    @rule(with_state=st.booleans())
    def prune(self, with_state):
        self.do("prune", ["optimizer.pt", "scheduler.pt", *["trainer_state.json"] * with_state])

    def finish(self):
        """Whatever came before shows in one more checkpoint, and in an adapter."""
        if self.stock.checkpoints():
            self.do("train", 2, "by name")
        if not self.stock.is_adapted:
            self.do("add_adapter", "q_proj", "default")
        self.do("save", "last")

    def teardown(self):
        if self.is_right:
            self.finish()
        compatfix.apply(exclude=["shifted-token-count"])  # unpatched, that makes every step of some releases wrong
        world, before = World(self.base), {}
        try:
            for number, (action, arguments, outputs, files) in enumerate(self.done):
                got, left = world.do(action, arguments)
                story = [one[:2] for one in self.done[: number + 1]]
                if outputs is None:  # then patched may do better, but must lose nothing that unpatched leaves alone
                    files = {name: one for name, one in files.items() if before.get(name, "new") == one}
                else:
                    assert got is not None and torch.equal(got, outputs), story
                assert [name for name in files if left.get(name, "lost") != files[name]] == [], story
                before = files
        finally:
            compatfix.revert()
            shutil.rmtree(world.root)


def test_wherever_the_unpatched_result_is_right_the_patched_one_is_the_same():
    Sequences.base = folders.saved(models.llama())
    options = settings(
        max_examples=50, stateful_step_count=6, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
    )
    run_state_machine_as_test(Sequences, settings=options)
