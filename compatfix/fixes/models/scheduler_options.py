"""`get_scheduler` drops its options for the inverse square root, and up to 4.51 for any layer-wise optimizer."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from compatfix.core.record import Fix, Hook, issue
from compatfix.core.versions import Span
from compatfix.runtime import functions, messages
from compatfix.runtime.patching import Patcher

_ID = "scheduler-options"
_OPTIONS = "scheduler_specific_kwargs"

# The options of the call for a layer-wise optimizer, while it calls `get_scheduler` for each layer.
_outer: ContextVar[dict[str, Any] | None] = ContextVar("outer", default=None)


def _patch(patcher: Patcher, optimization: Any) -> None:
    signature = functions.signature(optimization.get_scheduler)

    def get_scheduler(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        options = given.get(_OPTIONS) or _outer.get()
        if not options:
            return stock(*args, **kwargs)
        if hasattr(given["optimizer"], "optimizer_dict"):
            token = _outer.set(options)
            try:
                return stock(*args, **kwargs)
            finally:
                _outer.reset(token)
        schedule = optimization.TYPE_TO_SCHEDULER_FUNCTION[optimization.SchedulerType(given["name"])]
        # An option that the schedule does not have was ignored so far, and must not begin to raise.
        known = {name: value for name, value in options.items() if name in functions.signature(schedule).parameters}
        known = {name: value for name, value in known.items() if name not in signature.parameters}
        if known and given["name"] == "inverse_sqrt" and given.get("num_warmup_steps") is not None:
            messages.acted(_ID, f"the scheduler ignored {', '.join(known)}", "it now gets its options")
            return schedule(given["optimizer"], num_warmup_steps=given["num_warmup_steps"], **known)
        if known and not given.get(_OPTIONS):
            messages.acted(_ID, f"the scheduler ignored {', '.join(known)}", "it now gets its options")
            return stock(**{**given, _OPTIONS: known})
        return stock(*args, **kwargs)

    patcher.wrap_everywhere(optimization, "get_scheduler", get_scheduler, ("transformers",))


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="lr_scheduler_kwargs is ignored by some schedulers.",
    symptom="No message is printed. The learning rate follows the schedule's defaults.",
    remedy="The scheduler gets those of the options that it accepts.",
    upstream=issue(44908),
    affects=({"transformers": Span("4.38.0", "5.4.0")},),
    bites_if=[["ignored-scheduler-options"]],
    hooks=(Hook("transformers.optimization", _patch),),
    changes_numbers=True,
    only_if="you give options to inverse_sqrt, or before 4.52 to the schedule of a layer-wise optimizer",
)
