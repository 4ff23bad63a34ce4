"""transformers 5 reads two things in the files of 4 wrongly. Olmo 3's `rope_theta` reaches only its layers with full
attention, and BigBirdPegasusForCausalLM does not tie its head, which the files therefore lack.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from compatfix.core import gate, messages
from compatfix.core.fix import Fix, source
from compatfix.core.versions import Span
from compatfix.files import loading

_ID = "older-files"


def _tie(load: loading.Load) -> None:
    model, weights = load.result, load.weights
    if weights and "lm_head.weight" in weights.missing and type(model).__name__ == "BigBirdPegasusForCausalLM":
        from compatfix.files.loading import heads

        if model.config.tie_word_embeddings:
            load.weights = heads.tie_if_missing(weights)
            model._tied_weights_keys = {"lm_head.weight": "model.decoder.embed_tokens.weight"}
            messages.acted(
                _ID,
                "the head of BigBirdPegasusForCausalLM would have been randomly initialized",
                "it is tied, as its config says",
            )


def _convert(stock: Callable[..., Any], config: Any, /, **kwargs: Any) -> Any:
    base = kwargs.get("rope_theta") if config.rope_parameters is None else None
    rest = stock(config, **kwargs)
    local = config.rope_parameters.get("sliding_attention", {})
    if base is not None and local.get("rope_theta", base) != base:
        local["rope_theta"] = base
        messages.acted(_ID, "Olmo 3's rope_theta did not reach its sliding-window layers", "now it does")
    return rest


_OLMO = "transformers.models.olmo3.configuration_olmo3:Olmo3Config.convert_rope_params_to_dict"


FIX = Fix(
    id=_ID,
    severity="lost-work",
    summary="Olmo 3 or BigBirdPegasusForCausalLM that transformers 4 saved loads as another model.",
    symptom="The outputs differ. For the second, the load report lists lm_head.weight as missing.",
    remedy="rope_theta reaches every layer, and the head is tied.",
    upstream=source("transformers", "5.13.0", "models/olmo3/configuration_olmo3.py"),
    affects=({"transformers": Span("5.0.0")},),
    bites_if=[["misread-model"]],
    hooks=(*loading.AFTER.add(_tie, loading.MODEL), gate.around(_OLMO, _convert)),
    changes_numbers=True,
    only_if="you load BigBirdPegasusForCausalLM, or from 5.13 an Olmo 3 with a custom rope_theta",
)
