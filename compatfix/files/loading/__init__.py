"""The one wrapper of `from_pretrained`. A fix adds a stage to BEFORE or AFTER."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from compatfix.core.calls import Call
from compatfix.core.fix import Hook
from compatfix.core.gate import Stages
from compatfix.core.patching import Patcher
from compatfix.core.protocols import Module


class Weights(NamedTuple):
    """What upstream's loader did with a model's weight files. A `missing` tensor got no value from them."""

    model: Module
    files: tuple[str, ...]
    missing: frozenset[str]
    unexpected: frozenset[str]


class Load(Call):
    """One call of `cls.from_pretrained`. Its result is the model or the like, without what a keyword adds to that."""

    weights: Weights | None = None  # of a MODEL
    # Set by a stage that could make upstream's method fail. That method is then called again without the stages.
    retry_if: Callable[[Exception], bool] | None = None

    def __init__(self, kind: Hook, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__(function, args, kwargs)
        self.kind, self.cls, self.outer = kind, args[0], current()  # the outer load is the one that this is part of
        self.notes: dict[str, Any] = {}  # by fix id: what its first stage leaves for its second


BEFORE, AFTER = Stages[Load]("before loading"), Stages[Load]("after loading")

_current: ContextVar[Load | None] = ContextVar("load", default=None)


def current() -> Load | None:
    """The innermost load that the calling code is part of."""
    return _current.get()


def _from_pretrained(kind: Hook, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    load = Load(kind, stock, args, kwargs)
    token = _current.set(load)
    try:
        try:
            with load.cleanup:
                BEFORE.run(kind, load)
                returned = load.run()
        except Exception as error:
            if not (load.retry_if and load.retry_if(error)):
                raise
            load.notes.clear()
            returned = load.run()
        load.result = returned[0] if isinstance(returned, tuple) else returned
        if load.weights and load.weights.missing:
            load.weights = load.weights._replace(missing=_still_missing(load.weights))
        before = load.weights
        AFTER.run(kind, load)
        if isinstance(returned, tuple) and before and load.weights and load.weights is not before:
            _correct(returned[1], before, load.weights)
        return returned
    finally:
        _current.reset(token)


def _correct(info: dict[str, Any], before: Weights, after: Weights) -> None:
    """Take what the stages have loaded out of the report that `output_loading_info` asked for."""
    loaded = {"missing_keys": before.missing - after.missing, "unexpected_keys": before.unexpected - after.unexpected}
    for name, keys in loaded.items():
        info[name] = type(info[name])(key for key in info[name] if keys.isdisjoint({key, _own_name(after.model, key)}))


def _note_weights(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Wraps `_load_pretrained_model`. Its result is a tuple before 5.0, and holds a report from then."""
    result = stock(*args, **kwargs)
    if (load := current()) and load.kind is MODEL and not load.weights:  # a second call loads an adapter
        given = Call(stock, args, kwargs).named()
        model, files = given["model"], given.get("checkpoint_files") or given.get("resolved_archive_file") or ()
        report = result if hasattr(result, "missing_keys") else result[0]
        keys = (getattr(report, f"{name}_keys") for name in ("missing", "unexpected", "mismatched"))
        missing, unexpected, mismatched = keys if hasattr(report, "missing_keys") else result[1:4]
        names = {*missing, *(one if isinstance(one, str) else one[0] for one in mismatched)}
        load.weights = Weights(
            model,
            (files,) if isinstance(files, str) else tuple(map(str, files)),
            frozenset(_own_name(model, name) for name in names),
            frozenset(unexpected),
        )
    return result


def _still_missing(weights: Weights) -> frozenset[str]:
    """Without the tensors that were tied to a loaded one, and those that the model does not expect in a file."""
    tensors = dict(weights.model.named_parameters(remove_duplicate=False))
    loaded = {id(tensor) for name, tensor in tensors.items() if name not in weights.missing}
    ignored = weights.model._keys_to_ignore_on_load_missing or ()
    untied = (name for name in weights.missing if id(tensors.get(name)) not in loaded)
    return frozenset(name for name in untied if not any(re.search(pattern, name) for pattern in ignored))


def _own_name(model: Module, key: str) -> str:
    """Before 4.50 a missing key is reported with or without the backbone's prefix, as the checkpoint has its keys."""
    prefix, first = model.base_model_prefix, key.partition(".")[0]
    if first in model._modules or first in model._parameters or first in model._buffers:
        return key
    return f"{prefix}.{key}" if prefix in model._modules else key.removeprefix(f"{prefix}.")


def _kind(module_name: str, *prefixes: str) -> Hook:
    """For a module's classes whose names begin so. Each AutoModel class has its own copy of the method."""

    def patch(patcher: Patcher, module: ModuleType) -> None:
        for cls in {one for name, one in vars(module).items() if name.startswith(prefixes) and isinstance(one, type)}:
            if "from_pretrained" in vars(cls):
                patcher.wrap(cls, "from_pretrained", partial(_from_pretrained, kind))
        if kind is MODEL:
            patcher.wrap(module.PreTrainedModel, "_load_pretrained_model", _note_weights, takes=("model",))

    kind = Hook(f"transformers.{module_name}", patch, "loading")
    return kind


MODEL = _kind("modeling_utils", "PreTrainedModel")
CONFIG = _kind("configuration_utils", "PretrainedConfig", "PreTrainedConfig")
TOKENIZER = _kind("tokenization_utils_base", "PreTrainedTokenizerBase")
PROCESSOR = _kind("processing_utils", "ProcessorMixin")
PREPROCESSORS = (
    _kind("feature_extraction_utils", "FeatureExtractionMixin"),
    _kind("image_processing_base", "ImageProcessingMixin"),
    _kind("video_processing_utils", "BaseVideoProcessor"),
)
AUTO_MODEL = _kind("models.auto.modeling_auto", "AutoModel")
AUTO_CONFIG = _kind("models.auto.configuration_auto", "AutoConfig")
AUTO_TOKENIZER = _kind("models.auto.tokenization_auto", "AutoTokenizer")
AUTO_PROCESSORS = (
    _kind("models.auto.processing_auto", "AutoProcessor"),
    _kind("models.auto.image_processing_auto", "AutoImageProcessor"),
    _kind("models.auto.feature_extraction_auto", "AutoFeatureExtractor"),
)
