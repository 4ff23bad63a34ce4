"""At every step, accelerate's optimizer asks twice whether `lomo_optim` is installed, to see if it wraps one of those.

Each answer is a search through every folder of `sys.path`. No optimizer can come from a package that nothing has
imported, so until then the answer is no.
"""

from __future__ import annotations

import sys
from collections.abc import Callable

from compatfix.core import gate, messages
from compatfix.core.calls import SAME_RESULT
from compatfix.core.fix import TRAINING, Fix
from compatfix.core.versions import Span


def _if_imported(is_lomo_available: Callable[[], bool]) -> bool:
    messages.helped(FIX.id, SAME_RESULT)
    return "lomo_optim" in sys.modules and is_lomo_available()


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
    hooks=(gate.around("accelerate.optimizer:is_lomo_available", _if_imported, when=TRAINING, traced=True),),
)
