"""Arguments that TrainingArguments has renamed or dropped. The table is in `legacy/renames.py`."""

from __future__ import annotations

import os
from typing import Any

from compatfix.core import messages
from compatfix.core.fix import OLD_CODE, Fix, Hook, source
from compatfix.core.patching import Patcher
from compatfix.core.versions import Span, loaded_in
from compatfix.legacy import arguments, attributes, renames


def _rows() -> Any:
    return renames.in_this_release(renames.ARGUMENTS)


def _post_init(stock: Any, arguments: Any, /) -> None:
    if arguments.report_to is None:  # it asked for the default, which was "all" and is "none"
        arguments.report_to = "none"
        messages.say_once(
            'report_to=None is treated as "none", the default from transformers 5.0, so no tracker gets the '
            'logs. Set report_to="all" for the old default.'
        )
    stock(arguments)


def _patch(patcher: Patcher, module: Any) -> None:
    rows = _rows()
    attributes.take_old_names(patcher, module.TrainingArguments)
    if requires := getattr(module, "requires_backends", None):
        # At each use of `args.device` it looks for `args.__name__`, a miss that our `__getattr__` would make slow.
        patcher.set(module, "requires_backends", lambda arguments, backends: requires(type(arguments), backends))
    if loaded_in("transformers", Span("5.0.0")):
        patcher.wrap(module.TrainingArguments, "__post_init__", _post_init)
    if "warmup_ratio" in rows:
        renaming = arguments.renaming(
            patcher.name, {"warmup_ratio": rows["warmup_ratio"]}, module.TrainingArguments.set_lr_scheduler
        )
        patcher.wrap(module.TrainingArguments, "set_lr_scheduler", renaming)


def _patch_seq2seq(patcher: Patcher, module: Any) -> None:
    cls = module.Seq2SeqTrainingArguments
    patcher.wrap(cls, "__init__", arguments.renaming(patcher.name, _rows(), cls.__init__, keep=True))


def _patch_parser(patcher: Patcher, module: Any) -> None:
    from compatfix.legacy import parser

    parser.install(patcher, module.HfArgumentParser)


def _patch_trl_parser(patcher: Patcher, module: Any) -> None:
    from compatfix.legacy import parser

    parser.install(patcher, module.TrlParser)


def _patch_tensorboard(patcher: Patcher, module: Any) -> None:
    def init_writer(stock: Any, callback: Any, /, args: Any, *rest: Any, **kwargs: Any) -> Any:
        if folder := vars(args).get("logging_dir"):
            callback.logging_dir = os.path.expanduser(folder)
        return stock(callback, args, *rest, **kwargs)

    if "logging_dir" in _rows():
        patcher.wrap(module.TensorBoardCallback, "_init_summary_writer", init_writer, takes=("args",))


FIX = Fix(
    id="old-training-arguments",
    severity="crash",
    summary="TrainingArguments rejects evaluation_strategy, warmup_ratio, no_cuda and other removed arguments.",
    symptom='"TrainingArguments.__init__() got an unexpected keyword argument \'evaluation_strategy\'", or "Some '
    'specified arguments are not used by the HfArgumentParser".',
    errors=["got an unexpected keyword argument evaluation_strategy", "are not used by the HfArgumentParser"],
    remedy="A renamed argument is passed under its new name, also in subclasses, flags and config files. A removed one "
    "is ignored if that is harmless, and otherwise raises an error that says what to do.",
    upstream=source("transformers", "5.0.0", "training_args.py"),
    affects=({"transformers": Span("4.51.0")},),
    bites_if=[["old-code"]],
    hooks=(
        Hook("transformers.training_args", _patch),
        Hook("transformers.training_args_seq2seq", _patch_seq2seq),
        Hook("transformers.hf_argparser", _patch_parser),
        Hook("trl.scripts.utils", _patch_trl_parser),
        Hook("transformers.integrations.integration_utils", _patch_tensorboard),
    ),
    kind=OLD_CODE,
)
