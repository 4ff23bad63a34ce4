"""Scripts for transformers 4 set `num_beams` and the like on `model.config`. 5.0 then neither saves nor generates."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any

from compatfix.core import messages
from compatfix.core.fix import OLD_CODE, Fix, Hook
from compatfix.core.patching import Patcher, Shadow
from compatfix.core.protocols import Module
from compatfix.core.versions import Span
from compatfix.files import saving

_ID = "old-generation-settings"
_TOKENS = ("decoder_start_token_id", "bos_token_id", "eos_token_id", "pad_token_id")


def _assigned(model: Module) -> dict[str, Any]:
    """What upstream is about to refuse, if the script has assigned it. Loading leaves none of it on a config."""
    config, own = getattr(model, "config", None), getattr(model, "generation_config", None)
    if not hasattr(own, "_get_default_generation_params") or not hasattr(config, "_get_generation_parameters"):
        return {}
    if not all(type(one).__module__.startswith("transformers.") for one in (model, config)):
        return {}  # to a user's class, `top_k` or `temperature` may mean something else
    suspects = vars(config).keys() & (model.generation_config._get_default_generation_params().keys() - {"use_cache"})
    refused = model.config._get_generation_parameters() if suspects else {}
    return {name: value for name, value in refused.items() if name in suspects}


def _is_copy(own: Any) -> bool:
    """Whether a generation config was made from the model's config, and has not been changed since."""
    return bool(own._from_model_config) and getattr(own, "_original_object_hash", None) == hash(own)


def _pass_on(model: Module, settings: dict[str, Any]) -> None:
    own = model.generation_config
    was_copy = _is_copy(own)
    vars(own).update(settings)
    if was_copy:  # which transformers 4 made anew, with the tokens that such scripts set too
        vars(own).update({name: token for name in _TOKENS if (token := getattr(model.config, name, None)) is not None})
        own._original_object_hash = hash(own)
    messages.acted(_ID)
    messages.say_once(
        f"transformers 5 rejects {', '.join(settings)} on model.config, so compatfix uses model.generation_config."
    )


def _move(save: saving.Save) -> None:
    if settings := _assigned(save.saved):  # moved for good, as from 4.45 to 4.57
        _pass_on(save.saved, settings)
        vars(save.saved.config).update(dict.fromkeys(settings))


def _generate(place: int, stock: Any, model: Module, /, *args: Any, **kwargs: Any) -> Any:
    given = args[place] if len(args) > place else kwargs.get("generation_config")
    settings = _assigned(model) if given is None else {}
    if not settings:
        return stock(model, *args, **kwargs)
    if _is_copy(model.generation_config):
        _pass_on(model, settings)
    else:
        messages.say_once(
            f"generate() ignores {', '.join(settings)} of model.config, as transformers 4 did for a model with a "
            "generation config of its own. Set them on model.generation_config."
        )
    with ExitStack() as stack:
        for name in settings:
            stack.enter_context(Shadow(model.config, name, None))
        return stock(model, *args, **kwargs)


def _patch_generating(patcher: Patcher, generation: Any) -> None:
    # `generate` looks at max_length before it calls the second, which Whisper's own `generate` calls directly.
    for method, place in (("generate", 1), ("_prepare_generation_config", 0)):
        wrapper = partial(_generate, place)
        patcher.wrap(generation.GenerationMixin, method, wrapper, takes=("generation_config",), traced=True)


FIX = Fix(
    id=_ID,
    severity="crash",
    summary="A model with num_beams, max_length or the like set on its config cannot be saved and cannot generate.",
    symptom='"Some generation parameters are set in the model config" at the first checkpoint, or "You have modified '
    'the pretrained model configuration to control generation".',
    errors=[
        "Some generation parameters are set in the model config",
        "You have modified the pretrained model configuration",
    ],
    remedy="compatfix copies the settings to the generation config wherever transformers 4 did.",
    upstream="https://github.com/huggingface/transformers/pull/41695",
    affects=({"transformers": Span("5.0.0")},),
    bites_if=[["old-code"]],
    hooks=(
        *saving.BEFORE.add(_move, saving.MODEL),
        Hook("transformers.generation.utils", _patch_generating),
    ),
    kind=OLD_CODE,
)
