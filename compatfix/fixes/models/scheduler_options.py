"""`get_scheduler` drops its options for the inverse square root, and up to 4.51 for any layer-wise optimizer."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from compatfix.core import functions, gate, guard, messages
from compatfix.core.calls import CONTRADICTS, Call
from compatfix.core.fix import Fix, issue
from compatfix.core.versions import Span

_ID = "scheduler-options"
_OPTIONS = "scheduler_specific_kwargs"

# The options of the call for a layer-wise optimizer, while it calls `get_scheduler` for each layer.
_outer: ContextVar[dict[str, Any] | None] = ContextVar("outer", default=None)


def _get_scheduler(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call, optimization = Call(stock, args, kwargs), sys.modules["transformers.optimization"]
    if not (options := call[_OPTIONS] or _outer.get()):
        return call.run()
    if hasattr(call["optimizer"], "optimizer_dict"):
        with call.cleanup:
            call.cleanup.callback(_outer.reset, _outer.set(options))
            return call.run()
    schedule = optimization.TYPE_TO_SCHEDULER_FUNCTION.get(call["name"])
    # An option that the schedule does not have was ignored so far, and must not begin to raise.
    takes = set(functions.parameters(schedule)) - set(functions.parameters(stock)) if schedule else ()
    known = {name: value for name, value in options.items() if name in takes}
    is_inverse_root = call["name"] == "inverse_sqrt" and call["num_warmup_steps"] is not None
    if not known or (call[_OPTIONS] and not is_inverse_root):
        return call.run()
    messages.acted(_ID, f"the scheduler ignored {', '.join(known)}", "it now gets its options", CONTRADICTS)
    if is_inverse_root:
        with guard.users_code():
            return schedule(call["optimizer"], num_warmup_steps=call["num_warmup_steps"], **known)
    call[_OPTIONS] = known
    return call.run()


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="lr_scheduler_kwargs is ignored by some schedulers.",
    symptom="No message is printed. The learning rate follows the schedule's defaults.",
    remedy="The scheduler gets those of the options that it accepts.",
    upstream=issue(44908),
    affects=({"transformers": Span("4.38.0", "5.4.0")},),
    bites_if=[["ignored-scheduler-options"]],
    hooks=(gate.around("transformers.optimization:get_scheduler", _get_scheduler, imported_in=("transformers",)),),
    changes_numbers=True,
    only_if="you give options to inverse_sqrt, or before 4.52 to the schedule of a layer-wise optimizer",
)
