"""The shared losses leave labels, positions and the token count on the inputs' device.

ForCausalLMLoss moves its own labels and is never wrapped: from 5.10 Trainer recognises it by identity.
"""

from __future__ import annotations

import inspect
from typing import Any

from compatfix.core import messages
from compatfix.core.calls import RAISES
from compatfix.core.fix import Fix, Hook, source
from compatfix.core.patching import Patcher, Wrapper
from compatfix.core.versions import Span, loaded_in
from compatfix.errors import PatchError

# A loss function, the releases where it is at fault, and the arguments that must follow another's device.
_MOVES = (
    ("ForSequenceClassificationLoss", Span(fixed="4.48.0"), {"labels": "pooled_logits"}),
    ("ForTokenClassification", Span(fixed="4.48.0"), {"labels": "logits"}),
    ("ForQuestionAnsweringLoss", Span(), {"start_positions": "start_logits", "end_positions": "end_logits"}),
    ("fixed_cross_entropy", Span(fixed="4.53.0"), {"num_items_in_batch": "source"}),
)


def _moving(function: Any, moves: dict[str, str]) -> Wrapper:
    from torch import Tensor

    names = tuple(inspect.signature(function).parameters)
    if not {*moves, *moves.values()} <= set(names):
        raise PatchError(f"{function.__name__} has other parameters than expected")
    places = tuple((name, names.index(name), to, names.index(to)) for name, to in moves.items())

    def moved(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = list(args)
        for name, index, to, to_index in places:
            value = given[index] if index < len(given) else kwargs.get(name)
            logits = given[to_index] if to_index < len(given) else kwargs.get(to)
            if isinstance(value, Tensor) and isinstance(logits, Tensor) and value.device != logits.device:
                messages.helped(FIX.id, RAISES)
                if index < len(given):
                    given[index] = value.to(logits.device)
                else:
                    kwargs[name] = value.to(logits.device)
        return stock(*given, **kwargs)

    return moved


def _patch(patcher: Patcher, loss_utils: Any) -> None:
    for name, span, moves in _MOVES:
        if loaded_in("transformers", span):
            stock = getattr(loss_utils, name)
            patcher.wrap(loss_utils, name, _moving(stock, moves), traced=True)
            for key in [key for key, loss in loss_utils.LOSS_MAPPING.items() if loss is stock]:
                patcher.set(loss_utils.LOSS_MAPPING, key, getattr(loss_utils, name))


FIX = Fix(
    id="labels-device",
    severity="crash",
    summary="A model split over several devices crashes in its loss, because the labels stay on the first.",
    symptom='"Expected all tensors to be on the same device" with device_map: in sequence and token '
    "classification up to 4.47.1, with a tensor num_items_in_batch before 4.53, and in question answering in "
    "every release.",
    errors=["Expected all tensors to be on the same device"],
    remedy="Labels, answer positions and the token count are moved to the logits' device.",
    upstream=source("transformers", "4.46.0", "loss/loss_utils.py"),
    affects=({"transformers": Span("4.46.0")},),
    bites_if=[["several-devices"]],
    hooks=(Hook("transformers.loss.loss_utils", _patch),),
    stand_in="the meta device for a second GPU",
)
