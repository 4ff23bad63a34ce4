"""transformers 5 has dropped some settings and `head_mask`, and accepts them in silence."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from compatfix.core import functions, messages
from compatfix.core.calls import CONTRADICTS
from compatfix.core.fix import Fix, Hook, source
from compatfix.core.patching import Patcher
from compatfix.core.versions import Span, loaded_in
from compatfix.errors import IgnoredSettingError
from compatfix.files import loading
from compatfix.legacy.models import first_use

_ID = "ignored-settings"
_TIED = ("embed", "shared", "lm_head", "decoder")  # parts of the names that these settings can tie
_MASKS = ("head_mask", "decoder_head_mask", "cross_attn_head_mask")


def _refuse_saved(load: loading.Load) -> None:
    """Only a model that was saved where the setting counted is known to need it."""
    from compatfix.files.formats import ignored

    config = load.result.config
    if not type(load.result).__module__.startswith("transformers."):
        return
    inner = {name: getattr(config, name, None) for name in config.sub_configs}
    parts = {name: {**vars(part), "model_type": part.model_type} for name, part in inner.items() if part is not None}
    missing = load.weights.missing if load.weights else ()
    for setting in ignored.settings_in({**vars(config), **parts, "model_type": config.model_type}):
        ignoring = Span(setting.since)
        if "tie_" in setting.key and not any(part in key for key in missing for part in _TIED):
            continue  # the file has each of the tied tensors
        if loaded_in("transformers", ignoring) and not ignoring.covers(config.transformers_version):
            messages.helped(_ID, CONTRADICTS)
            raise IgnoredSettingError(
                f"{setting}. This would be another model. To load it anyway, exclude the fix {_ID!r}."
            )


def _forward(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    for name in _MASKS:
        if (mask := kwargs.get(name)) is not None and any(part is not None and (part != 1).any() for part in mask):
            messages.helped(_ID, CONTRADICTS)
            raise IgnoredSettingError(f"transformers ignores {name} from 5.0.0; the last release with it is 4.57.6.")
    return stock(*args, **kwargs)


def _patch(patcher: Patcher, modeling: ModuleType) -> None:
    def adapt(cls: Any) -> None:
        from compatfix.files.formats import ignored

        is_upstreams = cls.__module__.startswith("transformers.models.") and "forward" in vars(cls)
        had_mask = is_upstreams and ignored.entry(getattr(cls.config_class, "model_type", "")).get("head_mask")
        if had_mask and "head_mask" not in functions.parameters(cls.forward):
            patcher.wrap(cls, "forward", _forward, traced=True)

    first_use.on_first_use(patcher, modeling.PreTrainedModel, adapt, parents=True)


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary=(
        "A model with a setting that transformers 5 has dropped loads as another model, and head_mask has no effect."
    ),
    symptom="No message is printed, or only that some weights were not used.",
    remedy="IgnoredSettingError names the setting, and the last release that has it.",
    upstream=source("transformers", "5.0.0", "models/bert/modeling_bert.py"),
    affects=({"transformers": Span("5.0.0")},),
    hooks=(Hook("transformers.modeling_utils", _patch), *loading.AFTER.add(_refuse_saved, loading.MODEL)),
    only_if=(
        'you pass head_mask, or a model of transformers 4 has a setting such as position_embedding_type="relative_key"'
    ),
    bites_if=[["ignored-setting"]],
)
