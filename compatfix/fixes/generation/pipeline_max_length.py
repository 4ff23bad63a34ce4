"""From 4.52 a pipeline's defaults win over arguments: its own `max_new_tokens` over `max_length`, and the model's
`task_specific_params` over what the pipeline was made with.
"""

from __future__ import annotations

import math
from typing import Any
from weakref import WeakKeyDictionary

from compatfix.core import gate
from compatfix.core.calls import CONTRADICTS, Call, Edit
from compatfix.core.fix import Fix
from compatfix.core.patching import Shadow
from compatfix.core.versions import Span

_ID = "pipeline-max-length"
_SET_THE_LENGTH = {"max_new_tokens", "generation_config"}  # perhaps to the same number as the default
_made_with: WeakKeyDictionary[object, dict[str, Any]] = WeakKeyDictionary()  # each pipeline's generation arguments


def _note_arguments(call: Call) -> None:
    settings = {"generation_config", *getattr(getattr(call.instance, "generation_config", None), "__dict__", ())}
    if given := {name: value for name, value in call.kwargs.items() if name in settings and value is not None}:
        _made_with[call.instance] = given


def _room(call: Call, max_length: int) -> int:
    """The new tokens that it allows. The same keyword cuts the prompt, and is meant for that where it allows none."""
    config = call.instance.model.config
    if max_length > getattr(config, "max_position_embeddings", math.inf):
        return 0
    prompt = None if config.is_encoder_decoder else call["model_inputs"].get("input_ids")
    return max(0, max_length - (1 if prompt is None else int(prompt.shape[-1])))


def _keep_arguments(call: Call) -> Edit | None:
    pipeline, options = call.instance, {**call.kwargs, **(call.kwargs.get("generate_kwargs") or {})}
    config, default = (getattr(pipeline, name, None) for name in ("generation_config", "_default_generation_config"))
    given = _made_with.get(pipeline, {})
    if "generation_config" in options or not (config and default and (given or options.get("max_length"))):
        return None
    of_task = (getattr(pipeline.model.config, "task_specific_params", None) or {}).get(pipeline.task) or {}
    restored = {
        name: given[name]
        for name in given.keys() & of_task.keys() - options.keys()
        if getattr(config, name) == of_task[name] != given[name]
    }
    length = options.get("max_length") or ("max_length" in given and restored.get("max_length", config.max_length))
    if length:
        is_default = config.max_new_tokens == default.max_new_tokens != pipeline.model.generation_config.max_new_tokens
        if not (room := _room(call, length)):
            restored.pop("max_length", None)
        elif is_default and config.max_new_tokens and _SET_THE_LENGTH.isdisjoint({**given, **options}):
            # In a config, generate takes a max_length of 20 for the default, and adds the prompt's length.
            restored["max_new_tokens"] = None if options.get("max_length") else room
    if not restored:
        return None
    was = f"the pipeline's defaults for {', '.join(sorted(restored))} would have won over your arguments"
    return Edit(CONTRADICTS, was, "yours now hold", during=[Shadow(config, *setting) for setting in restored.items()])


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="A pipeline ignores max_length, and with some models other arguments too.",
    symptom=(
        'A warning says "Both `max_new_tokens` (=256) and `max_length` seem to have been set", or a GPT-2 pipeline '
        "that was made with do_sample=False samples."
    ),
    remedy="Your arguments hold, but for a max_length that the prompt already fills.",
    upstream="https://github.com/neuml/txtai/issues/912",
    affects=({"transformers": Span("4.52.0", "5.20.0")},),
    hooks=(
        gate.before("transformers.pipelines.base:Pipeline.forward", _keep_arguments, takes=("model_inputs",)),
        gate.after("transformers.pipelines.base:Pipeline.__init__", _note_arguments),
    ),
    changes_numbers=True,
    errors=["seem to have been set"],
    only_if="you pass max_length or other generation settings to a pipeline",
    bites_if=[["after-training"]],
)
