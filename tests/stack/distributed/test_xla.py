"""Real torch_xla on its CPU device."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

import compatfix

pytestmark = pytest.mark.on(torch_xla=())
forgets = pytest.mark.on(accelerate=("0.29.0", "0.29.2"))

REPLICAS = """
    import json, sys, threading
    if sys.argv[1] == "patched":
        import compatfix
        compatfix.apply()
    import torch, torch_xla.distributed.xla_multiprocessing as xmp
    from accelerate import Accelerator

    lock = threading.Lock()

    def replica(index):
        loader = Accelerator().prepare(torch.utils.data.DataLoader(range(8), batch_size=2))
        rows = [int(row) for batch in loader for row in batch]
        with lock:
            print(json.dumps(rows))

    if __name__ == "__main__":
        xmp.spawn(replica)
"""


@forgets
@pytest.mark.parametrize(
    ("mode", "wanted"), [("stock", [list(range(8))] * 2), ("patched", [[0, 1, 4, 5], [2, 3, 6, 7]])]
)
def test_two_replicas_read_disjoint_data(mode, wanted, tmp_path):
    script = tmp_path / "replicas.py"
    script.write_text(textwrap.dedent(REPLICAS))
    environment = {**os.environ, "CPU_NUM_DEVICES": "2"}
    done = subprocess.run([sys.executable, script, mode], env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert sorted(json.loads(line) for line in done.stdout.splitlines()) == wanted


@forgets
def test_a_state_built_before_apply_is_mended():
    from accelerate import PartialState

    state = PartialState()
    assert state.distributed_type == "NO"
    compatfix.apply(strict=True)
    assert state.distributed_type == "XLA"


@forgets
def test_after_an_accelerator_it_is_too_late(said):
    from accelerate import Accelerator

    Accelerator()
    assert compatfix.apply()["xla-state"].state == "failed"
    assert said("too late")


def test_the_saved_config_keeps_use_cache(tmp_path):
    compatfix.apply()
    import transformers

    from compatfix.probes.kit import data, models, training

    kept = []

    class AtSaving(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            model.config.save_pretrained(tmp_path)
            kept.append(json.loads((tmp_path / "config.json").read_text())["use_cache"])

    model = models.llama(use_cache=True)
    sharding = {"xla": True, "xla_fsdp_grad_ckpt": True, "transformer_layer_cls_to_wrap": ["LlamaDecoderLayer"]}
    options = {"fsdp": "full_shard", "fsdp_config": sharding, "use_cpu": False, "max_steps": 1}
    training.trainer_for(model, data.tokens(2), parts={"callbacks": [AtSaving()]}, **options).train()
    assert kept == [compatfix.status()["xla-checkpoint-cache"].affected]  # from 4.41 upstream turns it off for good
