"""From 4.52 a pipeline has a default of its own for `max_new_tokens`, which wins over the `max_length` of a call."""

from __future__ import annotations

import math
from weakref import WeakSet

from compatfix.core import gate
from compatfix.core.calls import CONTRADICTS, Call, Edit
from compatfix.core.fix import Fix
from compatfix.core.patching import Shadow
from compatfix.core.versions import Span

_ID = "pipeline-max-length"
_chose: WeakSet[object] = WeakSet()  # the pipelines that were made with a length, which may equal the default


def _note_choice(call: Call) -> None:
    if call.kwargs.get("max_new_tokens") or call.kwargs.get("generation_config"):
        _chose.add(call.instance)


def _drop_default(call: Call) -> Edit | None:
    pipeline, options = call.instance, {**call.kwargs, **(call.kwargs.get("generate_kwargs") or {})}
    config, default = (getattr(pipeline, name, None) for name in ("generation_config", "_default_generation_config"))
    if (
        not options.get("max_length")
        or {"max_new_tokens", "generation_config"} & options.keys()
        or not (config and default)
    ):
        return None
    is_default = config.max_new_tokens == default.max_new_tokens != pipeline.model.generation_config.max_new_tokens
    if not is_default or config.max_new_tokens is None or pipeline in _chose:
        return None
    if options["max_length"] > getattr(pipeline.model.config, "max_position_embeddings", math.inf):
        return None
    # The same keyword cuts the prompt. One that fills it leaves no room, so only that can have been meant.
    prompt = None if pipeline.model.config.is_encoder_decoder else call["model_inputs"].get("input_ids")
    if prompt is not None and prompt.shape[-1] >= options["max_length"]:
        return None
    was = f"the pipeline's default of {config.max_new_tokens} new tokens would have replaced max_length"
    return Edit(CONTRADICTS, was, "max_length now holds", during=[Shadow(config, "max_new_tokens", None)])


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="A pipeline ignores max_length, and generates up to 256 new tokens.",
    symptom='A warning says "Both `max_new_tokens` (=256) and `max_length` seem to have been set".',
    remedy="The max_length of a call holds, unless the prompt already fills it.",
    upstream="https://github.com/neuml/txtai/issues/912",
    affects=({"transformers": Span("4.52.0", "5.20.0")},),
    hooks=(
        gate.before("transformers.pipelines.base:Pipeline.forward", _drop_default, takes=("model_inputs",)),
        gate.before("transformers.pipelines.base:Pipeline.__init__", _note_choice),
    ),
    changes_numbers=True,
    errors=["seem to have been set"],
    only_if="you pass max_length to a pipeline that generates",
    bites_if=[["after-training"]],
)
