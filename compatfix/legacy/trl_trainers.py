"""Calls of TRL's trainers as they were written before the options moved into a config."""

from __future__ import annotations

import copy
import dataclasses
import importlib
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import transformers

from compatfix.core import functions, messages
from compatfix.core.patching import Shadow
from compatfix.errors import OldArgumentError
from compatfix.legacy import classes, renames, trl_data
from compatfix.legacy.trl_keywords import OVERRIDES, TRAINERS

FIX_ID = "old-trl-arguments"
_CUTS = ("max_prompt_length", "max_completion_length")


def make(base: Any, stock: Callable[..., None], trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    """Run the `__init__` of one of TRL's trainers. A call in today's form goes straight to it."""
    parameters = list(functions.signature(stock).parameters)[1:]
    rows = {
        name: row for name, row in renames.in_this_release(TRAINERS[base.__name__]).items() if name not in parameters
    }
    old = {name: kwargs.pop(name) for name in rows if name in kwargs}
    given = {**dict(zip(parameters, args)), **kwargs}
    config = given.get("args")
    lost = classes.rows_of(type(config))
    cuts = [name for name in _CUTS if name in lost and name not in _fields(config) and vars(config).get(name)]
    unfit = base.__name__ == "DPOTrainer" and config is not None and not hasattr(config, "model_init_kwargs")
    if not (old or cuts or unfit) or len(given) < len(args) + len(kwargs):
        return stock(trainer, *args, **kwargs)
    if "tokenizer" in given and "processing_class" not in given:  # where upstream would still rename it itself
        given["processing_class"] = given.pop("tokenizer")
    call = trl_data.Call(trainer, given, _translate(base.__name__, rows, old, given), "tokenizer" in old)
    if call.options or old or unfit:
        _refuse_uncalled(base, type(trainer))
        _configure(base, call)
    messages.acted(FIX_ID)
    with ExitStack() as call.during:
        _load_models(call)
        trl_data.PREPARE.get(base.__name__, lambda call: None)(call)
        stock(trainer, **given)
    return None


def _fields(config: Any) -> dict[str, Any]:
    return dict(getattr(config, "__dataclass_fields__", {}))


def _translate(
    name: str, rows: dict[str, renames.Removed], old: dict[str, Any], given: dict[str, Any]
) -> dict[str, Any]:
    """Put renamed keywords into `given`, and return those that are now the config's."""
    options = {key: value for key, value in old.items() if value is not None and rows[key].new.startswith("args.")}
    for key, value in old.items():
        if value is not None and key not in options:
            given.update(renames.translate(rows[key], value, given, f"{name}()"))
    if options:
        home = name.replace("Trainer", "Config")
        messages.say_once(f"{name}(): trl 0.13 moved {', '.join(options)} to {home}, so compatfix sets that.")
    return options


def _refuse_uncalled(base: type, cls: type) -> None:
    for method, since in OVERRIDES.get(base.__name__, {}).items():
        if hasattr(cls, method) and not hasattr(base, method) and cls.compute_loss is base.compute_loss:  # type: ignore[attr-defined]
            raise OldArgumentError(
                f"{cls.__name__} overrides {method}, which TRL no longer calls, so it would train as a plain "
                f'{base.__name__}. Install "trl<{since}", or override compute_loss.'
            )


def _configure(base: type, call: trl_data.Call) -> None:
    """Make the call's arguments a config of the trainer's own kind, with the moved options in it."""
    config_class = getattr(importlib.import_module(base.__module__), base.__name__.replace("Trainer", "Config"))
    config, fields, lost = call.given.get("args"), _fields(config_class), classes.rows_of(config_class)
    if config is None:
        config = transformers.TrainingArguments("tmp_trainer")
    values = {name: value for name, value in call.options.items() if name in fields}
    for name, value in call.options.items():
        if name in lost and name != "ref_model_init_kwargs":
            values.update(renames.translate(lost[name], value, {}, f"{base.__name__}()"))
    call.plain = not isinstance(config, config_class)
    if call.plain:
        # Every value comes from the caller's arguments, so none of the config's own defaults gets in.
        shared = {
            name: getattr(config, name) for name, one in _fields(transformers.TrainingArguments).items() if one.init
        }
        made = config_class(**{**shared, **values})
        vars(made).update({name: value for name, value in vars(config).items() if name not in vars(made)})
        call.given["args"] = made
        return
    for name, value in values.items():
        is_list = isinstance(getattr(config, name), list) and isinstance(value, str)
        setattr(config, name, [value] if is_list else value)


def _load_models(call: trl_data.Call) -> None:
    """A model that is given by name was a causal one in float32, whatever its checkpoint holds."""
    if not call.options and not call.plain:
        return
    config = call.given["args"]
    for name in ("model", "ref_model"):
        if isinstance(call.given.get(name), str):
            options = copy.copy(call.option(f"{name}_init_kwargs") or {})
            options["torch_dtype"] = options.pop("dtype", None) or options.get("torch_dtype") or "float32"
            call.given[name] = transformers.AutoModelForCausalLM.from_pretrained(call.given[name], **options)
        if f"{name}_init_kwargs" in (field.name for field in dataclasses.fields(config)):
            call.during.enter_context(Shadow(config, f"{name}_init_kwargs", None))
