"""What an old call of each of TRL's trainers meant for its data and its reference model."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import datasets
import transformers

from compatfix.core import messages
from compatfix.core.patching import Shadow
from compatfix.core.versions import Span, loaded_in
from compatfix.errors import OldArgumentError
from compatfix.legacy import trl_rows

_UNLIMITED = 1 << 30
# A config that uses one of these was written after the old preparation had gone.
_LATER_OPTIONS = ("assistant_only_loss", "completion_only_loss", "padding_free", "chat_template_path", "eos_token")


@dataclass
class Call:
    """One call of a trainer's `__init__`. `given` is what upstream gets, and `options` what has moved to the config."""

    trainer: Any
    given: dict[str, Any]
    options: dict[str, Any]
    says_tokenizer: bool
    plain: bool = False  # its arguments were not a config of the trainer's kind
    during: ExitStack[Any] = field(default_factory=ExitStack)

    def option(self, name: str, default: Any = None) -> Any:
        """An option, from the call or else from its config."""
        value = self.options.get(name, None if self.plain else vars(self.given["args"]).get(name))
        return default if value is None else value

    def shadow(self, instance: object, name: str, value: Any) -> None:
        """Give an attribute another value while upstream's `__init__` runs."""
        self.during.enter_context(Shadow(instance, name, value))

    def afterwards(self, action: Callable[[], None]) -> None:
        """Act once upstream's `__init__` has succeeded."""
        self.during.push(lambda error, *_: None if error else action())

    def prepare_with(self, prepare: Callable[[Any], Any]) -> None:
        """Have the data prepared by `prepare`, in place of today's way."""
        homes = [parent for parent in type(self.trainer).__mro__ if "_prepare_dataset" in vars(parent)]
        if not homes[0].__module__.startswith("trl."):
            raise OldArgumentError(
                f"{homes[0].__name__} overrides _prepare_dataset, whose arguments have changed. Install "
                '"trl<0.13", or set the options in the config and pass the tokenizer as processing_class.'
            )
        self.shadow(self.trainer, "_prepare_dataset", lambda dataset, *args, **kwargs: prepare(dataset))


def _each(prepare: Callable[[Any], Any], data: Any) -> Any:
    if isinstance(data, dict):
        return {name: prepare(one) for name, one in data.items()}
    return None if data is None else prepare(data)


def _has_adapter(model: Any) -> bool:
    return isinstance(model, getattr(sys.modules.get("peft"), "PeftModel", ()))


def _is_old_sft(call: Call) -> bool:
    if call.options or call.plain:
        return True
    if any(call.option(name) for name in _LATER_OPTIONS):
        return False
    columns = getattr(call.given.get("train_dataset"), "column_names", None) or ()
    has_text = call.given.get("formatting_func") or call.option("dataset_text_field") in columns
    return call.says_tokenizer and bool(has_text or "max_seq_length" in vars(call.given["args"]))


def _sft(call: Call) -> None:
    if not _is_old_sft(call):
        return
    given, trainer, config = call.given, call.trainer, call.given["args"]
    if given.get("processing_class") is None:
        given["processing_class"] = transformers.AutoTokenizer.from_pretrained(given["model"].config._name_or_path)
        given["processing_class"].pad_token = given["processing_class"].pad_token or given["processing_class"].eos_token
    tokenizer = getattr(given["processing_class"], "tokenizer", given["processing_class"])
    if _has_adapter(given["model"]):
        given.pop("peft_config", None)
    length = call.option("max_seq_length") or min(tokenizer.model_max_length, call.option("max_length", 1024))
    packing, formatting = call.option("packing", False), given.pop("formatting_func", None)
    texts = trl_rows.Texts(
        tokenizer,
        length,
        call.option("dataset_text_field", "text"),
        None if "dataset_text_field" in call.options and not packing else formatting,
        **{name: call.option(name) for name in trl_rows.Texts.TUNING if call.option(name) is not None},
        **call.option("dataset_kwargs", {}),
        keep_columns=not config.remove_unused_columns,
    )
    with config.main_process_first():
        train = _each(partial(texts.prepare, packing=packing), given.get("train_dataset"))
        evaluation = _each(
            partial(texts.prepare, packing=call.option("eval_packing", packing)), given.get("eval_dataset")
        )
    if given.get("data_collator") is None:
        unpacked = partial(transformers.DataCollatorForLanguageModeling, mlm=False)
        given["data_collator"] = (transformers.DataCollatorWithPadding if packing else unpacked)(tokenizer)
    # Upstream now refuses torch's data sets and guesses from the columns, so it sees the real ones only afterwards.
    given.update(train_dataset=datasets.Dataset.from_dict({"input_ids": [[0]]}), eval_dataset=evaluation)
    call.prepare_with(lambda dataset: dataset)
    call.shadow(config, "packing", False)
    messages.say_once(
        "SFTTrainer got arguments from before trl 0.15, so compatfix prepares the dataset as TRL did then: "
        f"formatting_func gets a batch, and packing concatenates texts into sequences of {length} tokens."
    )

    def finish() -> None:
        trainer.train_dataset, trainer._skip_prepare_dataset = train, True
        if packing and hasattr(train, "infinite"):
            train.infinite = config.max_steps > 0
        transformers.Trainer._set_signature_columns_if_needed(trainer)
        trainer._signature_columns = list({*trainer._signature_columns, "input_ids", "attention_mask", "labels"})

    call.afterwards(finish)


def _dpo(call: Call) -> None:
    given, trainer = call.given, call.trainer
    suffix = "_ids" if loaded_in("trl", Span("0.29.0")) else "_input_ids"
    if suffix == "_ids":
        call.afterwards(partial(_smooth_sigmoid, trainer))
    if not call.options and not call.plain:
        limits = [call.option(name) for name in ("max_prompt_length", "max_completion_length")]
        if suffix == "_ids" and any(limits):
            stock = trainer._prepare_dataset

            def prepare(dataset: Any, processor: Any, config: Any, name: str) -> Any:
                with Shadow(config, "max_length", None):  # or rows with a long prompt are dropped
                    return stock(dataset, processor, config, name).map(partial(trl_rows.cut_parts, *limits))

            call.shadow(trainer, "_prepare_dataset", prepare)
        return
    _old_reference(call)
    own_rows = getattr(type(trainer), "tokenize_row", None)
    if not hasattr(trainer, "_prepare_dataset") or given["model"].config.is_encoder_decoder:
        return
    if own_rows and not own_rows.__module__.startswith("trl."):
        return
    defaults = {"max_length": 512, "max_prompt_length": 128, "truncation_mode": "keep_end"}
    limits = [call.option(name, default) for name, default in defaults.items()]
    given["args"].max_length = limits[0]
    encode = partial(trl_rows.encode_pair, given["processing_class"], trl_rows.Limits(*limits), call.plain, suffix)
    call.prepare_with(lambda dataset: dataset.map(encode))
    messages.say_once(
        "DPOTrainer got arguments from before trl 0.13, so compatfix prepares the dataset as TRL did then: prompts "
        f"start with BOS, and an example over {limits[0]} tokens is truncated, first its prompt to {limits[1]} tokens."
    )


def _smooth_sigmoid(trainer: Any) -> None:
    """From 0.29 the sigmoid loss ignores `label_smoothing`. The robust loss at -e / (1 - 2e) is the smoothed one."""
    smoothing, kinds = trainer.label_smoothing, trainer.loss_types
    if not smoothing or "sigmoid" not in kinds:
        return
    if smoothing == 0.5 or set(kinds) - {"sigmoid", "sft"}:
        raise OldArgumentError(f'DPOTrainer(): label_smoothing={smoothing} with loss_type={kinds} needs "trl<0.29"')
    trainer.loss_types = ["robust" if kind == "sigmoid" else kind for kind in kinds]
    trainer.label_smoothing = -smoothing / (1 - 2 * smoothing)
    messages.say_once("DPOTrainer got arguments from before trl 0.29, so label_smoothing applies to the sigmoid loss.")


def _old_reference(call: Call) -> None:
    """The reference was the model without its adapter, or else a copy of the model as it is given."""
    given = call.given
    if given.get("peft_config") is not None and _has_adapter(given["model"]):
        given["model"] = given["model"].merge_and_unload()
    model = given["model"]
    if given.get("ref_model") is not None or given.get("peft_config") is not None:
        return
    if not _has_adapter(model):
        if loaded_in("trl", Span("0.29.0")) and not call.option("precompute_ref_log_probs"):
            given["ref_model"] = copy.deepcopy(model).requires_grad_(False).eval()
    elif loaded_in("trl", Span("0.29.0")) and "ref" not in model.peft_config:
        if call.option("precompute_ref_log_probs"):
            raise OldArgumentError("DPOTrainer(): with precompute_ref_log_probs, pass the adapter as peft_config")
        call.afterwards(lambda: model.delete_adapter("ref") if "ref" in model.peft_config else None)


def _reference_free(call: Call) -> None:
    """ORPO and CPO, which cut a long row's prompt before its answers."""
    trainer, config = call.trainer, call.given.get("args")
    if not config or "max_prompt_length" in config.__dataclass_fields__ or not call.option("max_prompt_length"):
        return
    if "torch_xla" in sys.modules:  # where each row is padded to max_length
        raise OldArgumentError('max_prompt_length needs "trl<0.28" on XLA')
    defaults = {"max_length": 512, "max_prompt_length": 128, "truncation_mode": "keep_end"}
    limits = trl_rows.Limits(*(call.option(name, default) for name, default in defaults.items()))
    call.shadow(config, "max_length", _UNLIMITED)

    def finish() -> None:
        trainer.max_length = limits.row
        if not trainer.is_encoder_decoder:
            for name in ("train_dataset", "eval_dataset"):
                setattr(trainer, name, _each(lambda data: data.map(limits.cut_labelled), getattr(trainer, name)))

    call.afterwards(finish)


def _reward(call: Call) -> None:
    """Rows came tokenized, under other names, and were taken as they were."""
    given = call.given
    columns = getattr(given.get("train_dataset"), "column_names", None) or ()
    if "input_ids_chosen" in columns and given.get("data_collator") is None and loaded_in("trl", Span("0.24.0")):
        for name in ("train_dataset", "eval_dataset"):
            given[name] = _each(lambda data: data.map(trl_rows.rename_scored), given.get(name))
        call.shadow(given["args"], "max_length", None)


PREPARE: dict[str, Callable[[Call], None]] = {
    "SFTTrainer": _sft,
    "DPOTrainer": _dpo,
    "ORPOTrainer": _reference_free,
    "CPOTrainer": _reference_free,
    "RewardTrainer": _reward,
}
