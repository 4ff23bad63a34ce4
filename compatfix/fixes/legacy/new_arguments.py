"""Code from today's docs, on a release that is pinned. The table is in `legacy/later.py`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from compatfix import loading
from compatfix.core.record import NEW_CODE, Fix, Hook, source
from compatfix.core.versions import Span
from compatfix.legacy import arguments
from compatfix.runtime import functions
from compatfix.runtime.patching import Patcher

_ID = "new-arguments"


def _translated(cls: Any, keywords: dict[str, Any], method: str) -> dict[str, Any]:
    """A `dtype` that the class or its config has itself is left alone."""
    if "dtype" not in keywords:
        return keywords
    from compatfix.legacy import later

    owners = filter(None, (cls, getattr(cls, "config_class", None)))
    is_own = any("dtype" in functions.signature(one.__init__).parameters for one in owners)
    return keywords if is_own else later.translated(later.missing(later.LOAD), keywords, f"{cls.__name__}.{method}()")


def _translate(load: loading.Load) -> None:
    """A model passes its config the keywords that it has left, and takes back those that the config does not use."""
    if not load.kwargs.get("return_unused_kwargs") and not hasattr(load.kwargs.get("config"), "dtype"):
        load.kwargs = _translated(load.cls, load.kwargs, "from_pretrained")


def _from_config(stock: Callable[..., Any], cls: type, /, *args: Any, **kwargs: Any) -> Any:
    return stock(cls, *args, **_translated(cls, kwargs, "from_config"))


def _patch_models(patcher: Patcher, module: Any) -> None:
    patcher.wrap(module.PreTrainedModel, "_from_config", _from_config)


def _taking_new_names(module_name: str, class_name: str, subclasses: bool = True) -> Hook:
    def patch(patcher: Patcher, module: Any) -> None:
        from compatfix.legacy import later

        cls = getattr(module, class_name)
        if later.rows_of(cls) and subclasses:
            arguments.in_every_subclass(patcher, cls, later.renaming)
        elif later.rows_of(cls):
            patcher.wrap(cls, "__init__", later.renaming(cls, cls.__init__))

    return Hook(module_name, patch)


def _patch_parser(patcher: Patcher, module: Any) -> None:
    from compatfix.legacy import later_parser

    later_parser.install(patcher, module.HfArgumentParser)


FIX = Fix(
    id=_ID,
    severity="crash",
    summary="Older releases reject dtype, eval_strategy, processing_class and a fraction as warmup_steps.",
    symptom="\"LlamaForCausalLM.__init__() got an unexpected keyword argument 'dtype'\", or "
    '"warmup_steps must be of type int and must be 0 or a positive integer".',
    errors=[
        "warmup_steps must be",
        *(f"got an unexpected keyword argument {name}" for name in ("dtype", "eval_strategy", "processing_class")),
    ],
    remedy="compatfix passes each argument under its older name, also in subclasses, flags and config files.",
    upstream=source("transformers", "5.0.0", "training_args.py"),
    affects=({"transformers": Span("4.38.0", "5.23.0")},),
    bites_if=[["new-code"]],
    hooks=(
        _taking_new_names("transformers.training_args", "TrainingArguments"),
        _taking_new_names("transformers.training_args_seq2seq", "Seq2SeqTrainingArguments", subclasses=False),
        _taking_new_names("transformers.trainer", "Trainer"),
        _taking_new_names("trl.trainer.model_config", "ModelConfig"),
        Hook("transformers.hf_argparser", _patch_parser),
        Hook("transformers.modeling_utils", _patch_models),
        *loading.BEFORE.add(_ID, _translate, loading.MODEL, loading.AUTO_MODEL, loading.CONFIG, loading.AUTO_CONFIG),
    ),
    kind=NEW_CODE,
)
