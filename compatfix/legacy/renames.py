"""The arguments that upstream has removed, and what becomes of each."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from compatfix.core import messages
from compatfix.core.versions import Span, loaded_in
from compatfix.errors import OldArgumentError

ANY: Any = object()


class Removed(NamedTuple):
    """One removed argument. At its old `default` it asks for nothing.

    With a successor `new`, `convert` gives the new value from the old; `key` puts it into a dict-valued successor.
    Without one, it is ignored if its value is among `harmless`, and otherwise refused with `advice`.
    """

    old: str
    since: str
    type: type
    default: Any = None
    new: str = ""
    convert: Callable[[Any], Any] = lambda value: value
    key: str = ""
    harmless: Any = ()
    advice: str = ""
    package: str = "transformers"

    def __hash__(self) -> int:
        return hash(self.old)  # `harmless` may hold a list

    @property
    def release(self) -> str:
        """The first release without it, in words."""
        return f"{self.package} {self.since}"


def _ratio(ratio: float) -> float:
    if not 0 <= ratio <= 1:
        raise OldArgumentError(f"warmup_ratio must be between 0 and 1, but is {ratio}")
    return min(ratio, math.nextafter(1, 0))  # 1.0 would mean one step


_AMP = {"harmless": ("cpu_amp", "cuda_amp"), "advice": "use fp16=True without apex"}
_HUB = 'give hub_model_id="organization/name"'

ARGUMENTS = (
    Removed("xpu_backend", "4.33.0", str, new="ddp_backend"),
    Removed("sharded_ddp", "4.36.0", str, "", harmless=(None, False, []), advice="use fsdp"),
    Removed("evaluation_strategy", "4.51.0", str, new="eval_strategy"),
    Removed("dispatch_batches", "4.51.0", bool, new="accelerator_config", key="dispatch_batches"),
    Removed("split_batches", "4.51.0", bool, new="accelerator_config", key="split_batches"),
    Removed("tp_size", "4.52.0", int, 0, harmless=(1,), advice='load the model with tp_plan="auto"'),
    Removed("use_ipex", "4.57.0", bool, False, advice="leave it out, since torch now includes IPEX's kernels"),
    Removed("no_cuda", "5.0.0", bool, False, "use_cpu"),
    Removed("per_gpu_train_batch_size", "5.0.0", int, new="per_device_train_batch_size"),
    Removed("per_gpu_eval_batch_size", "5.0.0", int, new="per_device_eval_batch_size"),
    Removed("adafactor", "5.0.0", bool, False, "optim", lambda _: "adafactor"),
    Removed("torchdynamo", "5.0.0", str, new="torch_compile_backend"),
    Removed("tpu_metrics_debug", "5.0.0", bool, False, "debug", lambda _: "tpu_metrics_debug"),
    Removed("include_inputs_for_metrics", "5.0.0", bool, False, "include_for_metrics", lambda _: ["inputs"]),
    Removed("include_tokens_per_second", "5.0.0", bool, False, "include_num_input_tokens_seen"),
    Removed("fsdp_min_num_params", "5.0.0", int, 0, "fsdp_config", key="min_num_params"),
    Removed(
        "fsdp_transformer_layer_cls_to_wrap",
        "5.0.0",
        str,
        new="fsdp_config",
        convert=lambda name: [name],
        key="transformer_layer_cls_to_wrap",
    ),
    Removed("push_to_hub_model_id", "5.0.0", str, new="hub_model_id"),
    Removed("push_to_hub_token", "5.0.0", str, new="hub_token"),
    Removed("push_to_hub_organization", "5.0.0", str, advice=_HUB),
    Removed("overwrite_output_dir", "5.0.0", bool, False, harmless=ANY),
    Removed("use_mps_device", "5.0.0", bool, False, harmless=ANY),
    Removed("jit_mode_eval", "5.0.0", bool, False, harmless=ANY),
    Removed("use_legacy_prediction_loop", "5.0.0", bool, False, harmless=ANY),
    Removed("fp16_opt_level", "5.0.0", str, "O1", harmless=ANY),
    Removed("tpu_num_cores", "5.0.0", int, harmless=ANY),
    Removed("half_precision_backend", "5.0.0", str, "auto", **_AMP),  # type: ignore[arg-type]
    Removed("fp16_backend", "5.0.0", str, "auto", **_AMP),  # type: ignore[arg-type]
    Removed("save_safetensors", "5.0.0", bool, True, advice="only safetensors are written now, so leave it out"),
    Removed("past_index", "5.0.0", int, -1, advice="carry the state between batches in a Trainer subclass"),
    Removed("mp_parameters", "5.0.0", str, "", advice="set SageMaker's options in its launcher"),
    Removed("ray_scope", "5.0.0", str, "last", advice="set the environment variable RAY_SCOPE"),
    Removed("group_by_length", "5.2.0", bool, False, "train_sampling_strategy", lambda _: "group_by_length"),
    Removed("warmup_ratio", "5.15.0", float, 0.0, "warmup_steps", _ratio),
    # Kept on the arguments, where the shim of TensorBoard's callback reads it.
    Removed(
        "logging_dir",
        "5.15.0",
        str,
        harmless=ANY,
        advice="the environment variable TENSORBOARD_LOGGING_DIR replaces it",
    ),
)
TRAINER = (Removed("tokenizer", "5.0.0", object, new="processing_class"),)
TRAIN = (Removed("model_path", "5.0.0", str, new="resume_from_checkpoint"),)

LOAD = (
    Removed("use_auth_token", "5.0.0", object, new="token"),
    Removed("resume_download", "5.0.0", bool, harmless=ANY),
)
_QUANTIZING = """
    load_in_8bit load_in_4bit llm_int8_threshold llm_int8_skip_modules llm_int8_enable_fp32_cpu_offload
    llm_int8_has_fp16_weight bnb_4bit_compute_dtype bnb_4bit_quant_type bnb_4bit_use_double_quant bnb_4bit_quant_storage
"""
LOAD_MODEL = (
    *LOAD,
    Removed("use_flash_attention_2", "4.53.0", bool, False, "attn_implementation", lambda _: "flash_attention_2"),
    *(Removed(name, "5.0.0", object, new="quantization_config", key=name) for name in _QUANTIZING.split()),
)
ACCELERATOR = tuple(
    Removed(name, "1.0.0", bool, new="dataloader_config", key=name, package="accelerate")
    for name in ("dispatch_batches", "even_batches", "use_seedable_sampler")
)
PUSH = (
    LOAD[0],
    Removed("use_temp_dir", "5.0.0", bool, harmless=ANY),
    Removed("safe_serialization", "5.0.0", bool, True, advice="only safetensors are written now, so leave it out"),
)
ADD_TOKENS = (Removed("replace_additional_special_tokens", "5.0.0", bool, True, "replace_extra_special_tokens"),)

# Values of a successor that mean "not given" beside an old argument.
_UNSET = {"warmup_steps": 0}


def in_this_release(table: tuple[Removed, ...]) -> dict[str, Removed]:
    """The rows whose argument the imported release no longer has, by old name."""
    return {row.old: row for row in table if loaded_in(row.package, Span(row.since))}


def translate(row: Removed, value: Any, given: Mapping[str, Any], caller: str) -> dict[str, Any]:
    """The new arguments that stand for an old one. `given` holds the new ones that the caller passed too."""
    if not row.new:
        if value is not None and value != row.default and row.harmless is not ANY and value not in row.harmless:
            raise OldArgumentError(
                f"{caller}: {row.release} removed {row.old}, and ignoring {row.old}={value!r} could "
                f"change training or lose output. {row.advice[:1].upper()}{row.advice[1:]}."
            )
        effect = row.advice if row.harmless is ANY and row.advice else "compatfix ignores it, so you can remove it"
        messages.say_once(f"{caller}: {row.release} removed {row.old}; {effect}.")
        return {}
    spelling = f'{row.new}={{"{row.key}": ...}}' if row.key else row.new
    messages.say_once(f"{caller}: {row.release} replaced {row.old} with {spelling}, so compatfix passes that.")
    current = given.get(row.new)
    # no_cuda=False with use_cpu=True is no contradiction: the old flag was only ever read when it was set.
    if value is None or (row.type is not object and value == row.default):
        return {}
    new = row.convert(value)
    if row.key:
        options = _as_dict(current)
        _agree(row, spelling, new, options.get(row.key), caller)
        return {row.new: {**options, row.key: new}}
    if isinstance(new, list) and current:
        return {row.new: list(dict.fromkeys([*current, *new]))}
    _agree(row, spelling, new, None if row.new in _UNSET and current == _UNSET[row.new] else current, caller)
    return {row.new: new}


def _agree(row: Removed, spelling: str, new: Any, current: Any, caller: str) -> None:
    if current is not None and current is not new and (row.type is object or current != new):
        raise OldArgumentError(f"{caller}: {row.old} and {spelling} have different values. Pass only {row.new}.")


def _as_dict(options: Any) -> dict[str, Any]:
    """A dict-valued argument, which can also be given as JSON, as a JSON file or as a dataclass."""
    if isinstance(options, str):
        if options.lstrip().startswith("{"):
            return dict(json.loads(options))
        with open(options, encoding="utf-8") as file:
            return dict(json.load(file))
    return dict(options.to_dict() if hasattr(options, "to_dict") else options or {})
