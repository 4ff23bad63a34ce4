"""Ask for the TPU under its old name, and give Accelerator an option of its data loaders."""

from __future__ import annotations

import accelerate

from compatfix.probes import Finding, any_of, crash


def _option() -> str | None:
    return "ignored" if accelerate.Accelerator(cpu=True, even_batches=False).even_batches else None


def probe() -> Finding:
    faults = {
        "is_tpu_available": crash(lambda: accelerate.utils.is_tpu_available, "is_tpu_available"),
        "DistributedType.TPU": crash(lambda: accelerate.DistributedType.TPU, "TPU"),
        "even_batches": crash(_option, "even_batches") or _option(),
    }
    return any_of(faults, "the old names work")
