"""At every step, accelerate's optimizer asks twice whether `lomo_optim` is installed, to see if it wraps one of those.

Each answer is a search through every folder of `sys.path`. No optimizer can come from a package that nothing has
imported, so until then the answer is no.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType

from compatfix.core.record import Fix, Hook
from compatfix.core.versions import Span
from compatfix.runtime.patching import Patcher


def _if_imported(is_lomo_available: Callable[[], bool]) -> bool:
    return "lomo_optim" in sys.modules and is_lomo_available()


def _patch(patcher: Patcher, optimizer_module: ModuleType) -> None:
    patcher.wrap(optimizer_module, "is_lomo_available", _if_imported, traced=True)


FIX = Fix(
    id="lomo-search",
    severity="waste",
    summary="accelerate searches the disk for the lomo_optim package twice in every optimizer step.",
    symptom="No message is printed. Each search asks the file system about every folder of sys.path, so it shows "
    "most with short steps.",
    remedy="The search is skipped until something has imported lomo_optim.",
    upstream="https://github.com/huggingface/accelerate/pull/2695",
    affects=({"accelerate": Span("0.30.0")},),
    only_if="lomo-optim is not installed",
    bites_if=[["always"]],
    hooks=(Hook("accelerate.optimizer", _patch),),
)
