"""A sharded checkpoint is read into a template, and accelerate makes that from an optimizer which has no state yet.

So nothing but the groups' settings is read. Here the template gets a place for every tensor that was saved.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from compatfix.core import gate, messages
from compatfix.core.fix import TRAINING, Fix, source
from compatfix.core.patching import intercept
from compatfix.core.versions import Span

_STATE = "optimizer.state."


def _loading(
    stock: Callable[..., None],
    /,
    fsdp_plugin: Any,
    accelerator: Any,
    optimizer: Any,
    model: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    def load(read: Callable[..., None], /, state_dict: dict[str, Any], **options: Any) -> None:
        keys = options["storage_reader"].read_metadata().state_dict_metadata
        saved = {key[len(_STATE) :].rpartition(".")[0] for key in keys if key.startswith(_STATE)}
        template = state_dict["optimizer"]  # torch can also give it flat
        if not saved or template.get("state") or any(key.startswith("state.") for key in template):
            return read(state_dict, **options)
        whole = get_optimizer_state_dict(model, getattr(optimizer, "optimizer", optimizer))
        # A tensor that never had a gradient has nothing to read, and keeps its fresh state.
        fresh = {name: whole["state"].pop(name) for name in set(whole["state"]) - saved}
        state_dict["optimizer"] = whole
        read(state_dict, **options)
        state_dict["optimizer"]["state"].update(fresh)
        return messages.acted(FIX.id)

    with intercept(checkpoint, "load", load, FIX.id):
        stock(fsdp_plugin, accelerator, optimizer, model, *args, **kwargs)


_LOAD = "accelerate.utils.fsdp_utils:load_fsdp_optimizer"


FIX = Fix(
    id="resume-sharded-optimizer",
    severity="lost-work",
    summary="Resuming under FSDP from a sharded checkpoint drops the optimizer's state, such as Adam's moments.",
    symptom="No message is printed. The steps after the resume differ from an uninterrupted run's, and the loss can "
    "jump. From accelerate 1.13 only FSDP 1 has it.",
    remedy="The saved state is loaded. Earlier checkpoints hold it too.",
    upstream=source("accelerate", "1.12.0", "utils/fsdp_utils.py"),
    affects=({"accelerate": Span("1.7.0")},),
    bites_if=[["resumed", "fsdp", "sharded-optimizer-lost"]],
    hooks=(gate.around(_LOAD, _loading, when=TRAINING, imported_in=gate.LIBRARIES),),
    stand_in="two gloo ranks on the CPU",
    changes_numbers=True,
    only_if="you resume under FSDP with SHARDED_STATE_DICT (from accelerate 1.13, FSDP 1)",
)
