"""Wraps what a program calls of the libraries, and notes the first calls from each of its places."""

from __future__ import annotations

import inspect
import os
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary

from compatfix.comparing import settings
from compatfix.comparing.calls import EACH_PLACE, Entry, places
from compatfix.comparing.calls.generating import Generation
from compatfix.comparing.calls.journal import Journal
from compatfix.comparing.calls.summaries import Summary, digest
from compatfix.comparing.progress import progress
from compatfix.core.declarations import SCRATCH
from compatfix.core.fix import Hook
from compatfix.core.patching import Patcher

Stock = Callable[..., Any]
_OF_TEXT = "__call__ encode encode_plus batch_encode_plus tokenize apply_chat_template decode batch_decode"
_FEATURES = "get_text_features get_image_features get_audio_features"
# By class: its name in the record, and the methods that are followed in it and in its subclasses, by their stage.
_FOLLOWED = {
    "transformers.modeling_utils:PreTrainedModel": (
        "model",
        {"weights": "from_pretrained", "outputs": f"__call__ {_FEATURES}", "generation": "generate"},
    ),
    "transformers.generation.utils:GenerationMixin": ("model", {"generation": "generate"}),
    "transformers.tokenization_utils_base:PreTrainedTokenizerBase": ("tokenizer", {"data": _OF_TEXT}),
    "transformers.processing_utils:ProcessorMixin": ("processor", {"data": _OF_TEXT}),
    "transformers.image_processing_utils:BaseImageProcessor": ("processor", {"data": "__call__"}),
    "transformers.feature_extraction_utils:FeatureExtractionMixin": ("processor", {"data": "__call__"}),
    "transformers.pipelines.base:Pipeline": ("pipeline", {"outputs": "__call__"}),
    "transformers.trainer:Trainer": ("trainer", {"outputs": "evaluate predict"}),
    "peft.peft_model:PeftModel": ("model", {"weights": "from_pretrained", "outputs": "__call__"}),
    "sentence_transformers:SentenceTransformer": ("model", {"outputs": "encode"}),
    "sentence_transformers:CrossEncoder": ("model", {"outputs": "predict"}),
}
_TIMINGS = ("_runtime", "_per_second", "_time")


class _Thread(threading.local):
    """The followed call that is running, of which nested ones are only a part."""

    inside = ""
    generation: Generation | None = None
    has_generated = False


_thread, _counts = _Thread(), Counter[tuple[places.Place, str]]()
_tokenizers: WeakValueDictionary[str, Any] = WeakValueDictionary()  # by their folder or Hub id
_journal = Journal(Path(os.environ.get(SCRATCH, "")))


def _is_traced_by_torch() -> bool:
    torch = sys.modules.get("torch")
    compiling = getattr(getattr(torch, "compiler", None), "is_compiling", None)
    return bool(torch and ((compiling and compiling()) or torch.jit.is_tracing()))


def _is_main_process() -> bool:
    """Workers take their tasks in no fixed order."""
    workers = sys.modules.get("multiprocessing")
    return os.environ.get("RANK", "0") == "0" and not (workers and workers.parent_process())


def _follow(what: str, stage: str, stock: Stock, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _is_traced_by_torch():
        return stock(owner, *args, **kwargs)
    outer = _thread.inside
    if outer and (outer, stage) != ("pipeline()", "generation"):
        return stock(owner, *args, **kwargs)
    _thread.inside, _thread.has_generated = what, bool(outer)
    try:
        place = None if what == "model()" and progress.takes(owner, args, kwargs) else places.here()
        if place is None or _journal.is_full or _counts[place, what] >= EACH_PLACE or not _is_main_process():
            return stock(owner, *args, **kwargs)
        _counts[place, what] += 1
        return _noted(place, what, stage, partial(stock, owner, *args, **kwargs), owner, args, kwargs)
    finally:
        _thread.inside, _thread.generation = outer, None


def _noted(
    place: places.Place, what: str, stage: str, run: Stock, owner: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Any:
    """A value that cannot be summed up is left out of the record, and never fails the call."""
    call: Entry = {"place": str(place), "source": digest(place.source()), "what": what, "stage": stage}
    call.update(step=progress.steps, by_pipeline=place.by_pipeline)
    with suppress(Exception):
        if stage == "generation":
            _thread.generation = Generation(owner, kwargs)
        if stage == "weights":
            call["dtype_given"] = str(kwargs.get("dtype", kwargs.get("torch_dtype"))).removeprefix("torch.")
        else:
            call["given"] = Summary({**{str(place): value for place, value in enumerate(args)}, **kwargs}).leaves
    random = _random_state()
    try:
        result = run()
    except Exception as error:
        call["raised"] = _last_line(error)
        raise
    else:
        with suppress(Exception):
            call.update(_weights(result) if stage == "weights" else _returned(what, owner, result, kwargs))
        return result
    finally:
        with suppress(Exception):
            if stage != "weights" and random != _random_state():
                call.update(random=random, seed=settings.seed())
            if call.keys() & {"raised", "result", "weights"}:  # not if Ctrl-C has cut it short
                _journal.add(call)


def _last_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:1000]


def _random_state() -> str | None:
    if "torch" not in sys.modules:
        return None
    from compatfix.comparing import sketches

    return sketches.random_state()


def _weights(model: Any) -> Entry:
    from compatfix.comparing import sketches

    described = {"dtype": settings.dtype_of(model), "settings": settings.of_config(model.config)}
    parts = (type(part) for part in model.modules() if hasattr(part, "_init_weights"))
    is_own = any(not part.__module__.startswith("transformers.") for part in parts)
    return {**described, "is_own": is_own, **sketches.of_weights(sketches.grouped(model.named_parameters()))}


def _returned(what: str, owner: Any, result: Any, kwargs: Mapping[str, Any]) -> Entry:
    if what.startswith(("tokenizer", "processor")):
        tokenizer = getattr(owner, "tokenizer", owner) if what.startswith("processor") else owner
        if not hasattr(tokenizer, "convert_ids_to_tokens"):
            return {"result": Summary(result, whole=True).leaves}
        _tokenizers[str(tokenizer.name_or_path)] = tokenizer
        described = {**settings.of_tokenizer(tokenizer), "chat_template": digest(tokenizer.chat_template)}
        return {"result": Summary(result, whole=True, tokenizer=tokenizer).leaves, "settings": described}
    model, generation = owner if what.startswith("model") else owner.model, _thread.generation
    call: Entry = {"dtype": settings.dtype_of(model), "is_coarse": settings.is_coarse(model)}
    if generation:
        known = list(_tokenizers.values())
        tokenizer = _tokenizers.get(str(getattr(model, "name_or_path", "")), known[0] if len(known) == 1 else None)
        summary = Summary(result, whole=True, tokenizer=tokenizer, start=generation.start or 0)
        return {**call, "result": summary.leaves, "settings": generation.settings(), "ties": generation.ties()}
    if what.startswith("trainer"):
        metrics = {
            name: value for name, value in getattr(result, "metrics", result).items() if not name.endswith(_TIMINGS)
        }
        result = {"predictions": getattr(result, "predictions", None), **metrics}
    if _thread.has_generated:
        call["stage"] = "generation"
    attention = getattr(getattr(model, "config", None), "_attn_implementation", None)
    call["settings"] = {"training": model.training, "attn_implementation": attention}
    mask = kwargs.get("attention_mask")
    return {**call, "result": Summary(result, whole=True, mask=mask if hasattr(mask, "numel") else None).leaves}


def _scored(stock: Stock, processors: Any, /, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
    scores = stock(processors, input_ids, *args, **kwargs)
    if not _is_traced_by_torch() and _thread.generation:
        with suppress(Exception):
            _thread.generation.scored(input_ids, scores)
    return scores


def _merged(stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
    result = stock(*args, **kwargs)
    if not _is_traced_by_torch() and _thread.generation:
        _thread.generation.merged(result[0])
    return result


def _module_call(base: Any) -> Stock:
    """A model class has no `__call__` of its own to wrap, and torch.compile has to be able to run through this one."""

    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = super(base, self).__call__
        if _is_traced_by_torch():
            return call(*args, **kwargs)
        return _follow("model()", "outputs", lambda _, /, *args, **kwargs: call(*args, **kwargs), self, *args, **kwargs)

    return __call__


def _is_method(member: object) -> bool:
    """A user's subclass may have anything under such a name."""
    return isinstance(member, classmethod) or inspect.isfunction(member)


def _patch(target: str, patcher: Patcher, module: ModuleType) -> None:
    base, (label, by_stage) = getattr(module, target.partition(":")[2]), _FOLLOWED[target]

    def wrap(cls: Any) -> None:
        for stage, names in by_stage.items():
            for name in vars(cls).keys() & names.split():
                what = f"{label}()" if name == "__call__" else f"{label}.{name}"
                if _is_method(vars(cls)[name]):  # `forward` calls those for features, perhaps under torch.compile
                    patcher.wrap(cls, name, partial(_follow, what, stage), traced=name.endswith("_features"))
        for subclass in cls.__subclasses__():
            wrap(subclass)

    wrap(base)
    patcher.on_subclass(base, wrap)
    if label == "model" and "__call__" in by_stage.get("outputs", ""):
        patcher.set(base, "__call__", _module_call(base))
    if "_prepare_generation_config" in vars(base):
        patcher.wrap(base, "_prepare_generation_config", _merged)


def _patch_scores(patcher: Patcher, module: ModuleType) -> None:
    patcher.wrap(module.LogitsProcessorList, "__call__", _scored, traced=True)


def note_crashes() -> None:
    """Have the error that ends this process go into the record."""
    stock = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        if isinstance(error, Exception):
            with suppress(OSError):
                text = "".join(traceback.format_exception_only(kind, error))[-2000:].strip()
                _journal.add_crash(text, places.of_crash(trace))
        stock(kind, error, trace)

    sys.excepthook = excepthook


HOOKS = (
    *(Hook(target.partition(":")[0], partial(_patch, target)) for target in _FOLLOWED),
    Hook("transformers.generation.logits_process", _patch_scores),
)
