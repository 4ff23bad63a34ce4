"""Save Adam's state as shards under FSDP, and load it into a new optimizer."""

from __future__ import annotations

import tempfile
from functools import partial
from typing import Any

import accelerate.utils
import torch
from accelerate import Accelerator, PartialState

from compatfix.probes import Finding
from compatfix.probes.kit import ranks


def _moments(optimizer: Any) -> float:
    shards = (state["exp_avg"] for state in optimizer.state.values() if state)
    return sum(ranks.from_both(sum(float(getattr(shard, "_local_tensor", shard).abs().sum()) for shard in shards)))


def lost(version: str, folder: str, unused: bool = False, kind: str = "SHARDED") -> str | None:
    """On one of two ranks. An `unused` layer gets no gradient, and so has no state."""
    PartialState(cpu=True)
    ranks.as_if_on_gpus(
        FSDP_VERSION=version,
        FSDP_STATE_DICT_TYPE=f"{kind}_STATE_DICT",
        FSDP_USE_ORIG_PARAMS="true",
        FSDP_RESHARD_AFTER_FORWARD="true" if version == "2" else "FULL_SHARD",
    )
    accelerator, pairs = Accelerator(), []
    for _ in range(2):
        model = torch.nn.Linear(4, 4)
        if unused:
            model.unused = torch.nn.Linear(4, 4)
        pairs.append(accelerator.prepare(model, torch.optim.Adam(model.parameters())))
    (model, optimizer), (new_model, new_optimizer) = pairs
    model(torch.ones(1, 4)).sum().backward()
    optimizer.step()
    plugin = accelerator.state.fsdp_plugin
    accelerate.utils.save_fsdp_optimizer(plugin, accelerator, optimizer, model, folder)
    accelerate.utils.load_fsdp_optimizer(plugin, accelerator, new_optimizer, new_model, folder)
    saved, loaded = _moments(optimizer), _moments(new_optimizer)
    return None if loaded == saved else f"first moments of size {saved:.3g} came back as {loaded:.3g}"


def probe() -> Finding:
    if not hasattr(accelerate.utils.fsdp_utils, "_prepare_sd_options"):
        return Finding(False, "this release reads the shards by their own index")
    fault = ranks.on_two_ranks(partial(lost, "1", tempfile.mkdtemp()))
    return Finding(fault is not None, fault or "the optimizer's state is restored")
