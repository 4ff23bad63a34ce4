"""Code from today's docs, on a release that is pinned. The table is in `legacy/later.py`."""

from __future__ import annotations

from functools import partial
from types import ModuleType
from typing import Any

from compatfix.core import functions, gate
from compatfix.core.calls import Call, Edit, keywords_instead
from compatfix.core.fix import NEW_CODE, Fix, Hook, source
from compatfix.core.patching import Patcher
from compatfix.core.versions import Span
from compatfix.files import loading

_ID = "new-arguments"


def _translate(method: str, call: Call) -> Edit | None:
    """A `dtype` that the class or its config has itself is left alone.

    A model passes its config the keywords that it has left, and takes back those that the config does not use.
    """
    cls, given = call.instance, call.kwargs
    is_passed_on = given.get("return_unused_kwargs") or hasattr(given.get("config"), "dtype")
    if "dtype" not in given or (is_passed_on and method == "from_pretrained"):
        return None
    from compatfix.legacy import later

    owners = filter(None, (cls, getattr(cls, "config_class", None)))
    if any("dtype" in functions.signature(owner.__init__).parameters for owner in owners):
        return None
    return keywords_instead(call, later.translated(later.missing(later.LOAD), given, f"{cls.__name__}.{method}()"))


def _patch_parser(patcher: Patcher, module: ModuleType) -> None:
    from compatfix.legacy import later_parser

    later_parser.install(patcher, module.HfArgumentParser)


def _taking_new_names(module_name: str, class_name: str, subclasses: bool = True) -> Hook:
    def patch(patcher: Patcher, module: Any) -> None:
        from compatfix.legacy import arguments, later

        cls = getattr(module, class_name)
        if later.rows_of(cls) and subclasses:
            arguments.in_every_subclass(patcher, cls, later.renaming)
        elif later.rows_of(cls):
            patcher.wrap(cls, "__init__", later.renaming(cls, cls.__init__))

    return Hook(module_name, patch, when=(module_name,))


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
        gate.before("transformers.modeling_utils:PreTrainedModel._from_config", partial(_translate, "from_config")),
        *loading.BEFORE.add(
            partial(_translate, "from_pretrained"),
            loading.MODEL,
            loading.AUTO_MODEL,
            loading.CONFIG,
            loading.AUTO_CONFIG,
        ),
    ),
    kind=NEW_CODE,
)
