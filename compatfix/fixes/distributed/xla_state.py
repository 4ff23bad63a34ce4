"""accelerate 0.29.0 and 0.29.1 detect XLA, and then overwrite the result with that of one plain process."""

from __future__ import annotations

import os
from typing import Any

from compatfix.core import messages
from compatfix.core.calls import CONTRADICTS
from compatfix.core.fix import Fix, Hook
from compatfix.core.patching import Patcher
from compatfix.core.versions import Span
from compatfix.errors import PatchError


def _on_xla(state_module: Any) -> dict[str, Any]:
    """What PartialState holds for this XLA replica."""
    xm = state_module.xm
    on_tpu = state_module.is_torch_xla_available(check_is_tpu=True)
    return {
        "backend": "xla",
        "distributed_type": state_module.DistributedType.XLA,
        "num_processes": xm.xrt_world_size(),
        "process_index": xm.get_ordinal(),
        "local_process_index": xm.get_local_ordinal() if on_tpu else _local_index(xm),
    }


def _local_index(xm: Any) -> int:
    return int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else int(xm.get_local_ordinal())


def _patch(patcher: Patcher, module: Any) -> None:
    def init(stock: Any, state: Any, /, cpu: bool = False, **kwargs: Any) -> None:
        # Filled in beforehand, because under a launcher upstream's own set-up would start a gloo group.
        shared = state._shared_state
        if not shared and not cpu and not kwargs.get("_use_sagemaker_dp") and module.is_torch_xla_available():
            device = module.xm.xla_device()
            module.xm.set_replication(device, module.xm.get_xla_supported_devices())
            debug = module.parse_flag_from_env("ACCELERATE_DEBUG_MODE")
            shared.update(_cpu=False, device=device, debug=debug, **_on_xla(module))
            messages.acted(FIX.id, proof=CONTRADICTS)
        stock(state, cpu, **kwargs)

    built = module.PartialState.__new__(module.PartialState)
    if built._shared_state:
        built.__dict__ = built._shared_state
        if built.device.type == "xla" and built.distributed_type != module.DistributedType.XLA:
            if module.AcceleratorState.__new__(module.AcceleratorState)._shared_state or built.backend is not None:
                raise PatchError("it is too late: accelerate is set up already. Call apply() at the top of the script")
            vars(built).update(_on_xla(module))
    patcher.wrap(module.PartialState, "__init__", init, takes=("cpu",))


FIX = Fix(
    id="xla-state",
    severity="lost-work",
    summary="accelerate forgets that it is on XLA, so every replica reads all the data, or Trainer crashes.",
    symptom='PartialState has distributed type NO and one process. Under SPMD, Trainer fails with "The dataloader '
    'must be a `torch_xla.distributed.parallel_loader.MpDeviceLoader`"; without it nothing is printed.',
    errors=["The dataloader must be a torch_xla"],
    remedy="The state gets XLA's type, world size and indices. apply() must come before any Accelerator or Trainer.",
    upstream="https://github.com/huggingface/accelerate/issues/2629",
    affects=({"accelerate": Span("0.29.0", "0.29.2"), "torch_xla": Span()},),
    bites_if=[["xla"]],
    hooks=(Hook("accelerate.state", _patch),),
    stand_in="XLA's CPU device",
    changes_numbers=True,
)
