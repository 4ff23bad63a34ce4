"""Small helpers. Each imports what it needs when it is called."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable
from typing import Any

from compatfix.core.protocols import Module, Tensor


class ShardedDDPOption(str, enum.Enum):
    """fairscale's modes, which copies of `create_optimizer` compare `Trainer.sharded_ddp` with."""

    SIMPLE = "simple"
    ZERO_DP_2 = "zero_dp_2"
    ZERO_DP_3 = "zero_dp_3"
    OFFLOAD = "offload"
    AUTO_WRAP = "auto_wrap"


def always() -> bool:
    """For what every release now requires."""
    return True


def never() -> bool:
    """For what no release now supports, installed or not."""
    return False


def send_example_telemetry(example_name: str, *example_args: object, framework: str = "pytorch") -> None:
    """Sends nothing, as it did with telemetry turned off."""


def is_torch_tpu_available(check_device: bool = True) -> bool:
    """Whether torch_xla is there."""
    from accelerate.utils import is_torch_xla_available

    return bool(is_torch_xla_available())


def top_k_top_p_filtering(
    logits: Tensor, top_k: int = 0, top_p: float = 1.0, filter_value: float = -math.inf, min_tokens_to_keep: int = 1
) -> Tensor:
    """The logits, with those outside the top k or the nucleus set to `filter_value`."""
    import transformers

    if top_k > 0:
        logits = transformers.TopKLogitsWarper(top_k, filter_value, min_tokens_to_keep)(None, logits)
    if 0 <= top_p <= 1:
        logits = transformers.TopPLogitsWarper(top_p, filter_value, min_tokens_to_keep)(None, logits)
    return logits


def dtype_byte_size(dtype: Any) -> float:
    """The bytes that one element takes, where a boolean counted as one bit."""
    return 1 / 8 if str(dtype) == "torch.bool" else int(dtype.itemsize)


def get_parameter_device(parameter: Module) -> Any:
    """The device of a module's first parameter."""
    return next(parameter.parameters()).device


def get_parameter_dtype(parameter: Module) -> Any:
    """The type of a module's first floating parameter, or else of its last."""
    types = [weight.dtype for weight in parameter.parameters()]
    return next((kind for kind in types if kind.is_floating_point), types[-1])


def find_pruneable_heads_and_indices(
    heads: Iterable[int], n_heads: int, head_size: int, already_pruned_heads: set[int]
) -> tuple[set[int], Tensor]:
    """The heads that are still to prune, and the indices of the features that stay."""
    import torch

    left = set(heads) - already_pruned_heads
    places = {head - sum(pruned < head for pruned in already_pruned_heads) for head in left}
    kept = [index for index in range(n_heads * head_size) if index // head_size not in places]
    return left, torch.tensor(kept, dtype=torch.long)


def get_kbit_device_map() -> dict[str, int] | None:
    """The whole model on this process's accelerator, if there is one."""
    import torch
    from accelerate import PartialState
    from accelerate.utils import is_xpu_available

    return {"": PartialState().local_process_index} if torch.cuda.is_available() or is_xpu_available() else None


def pad_to_length(tensor: Tensor, length: int, pad_value: float, dim: int = -1) -> Tensor:
    """The tensor, filled up at the end of one dimension."""
    import torch

    shape = list(tensor.shape)
    shape[dim] = length - shape[dim]
    return torch.cat([tensor, tensor.new_full(shape, pad_value)], dim) if shape[dim] > 0 else tensor


class LengthSampler:
    """Draws a length from `min_value` up to, but without, `max_value`, with numpy's global generator."""

    def __init__(self, min_value: int, max_value: int) -> None:
        self.values = list(range(min_value, max_value))

    def __call__(self) -> Any:
        import numpy

        return numpy.random.choice(self.values)


def strtobool(val: str) -> bool:
    """The truth that a word such as "yes" or "0" stands for."""
    from accelerate.utils import str_to_bool

    return bool(str_to_bool(val))


def default_logdir() -> str:
    """A folder for TensorBoard, named after the time and the host."""
    import socket
    import time

    return f"runs/{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}"


def is_remote_url(url_or_filename: str) -> bool:
    """Whether it is an address on the web."""
    return url_or_filename.lower().startswith(("http:", "https:"))


FLAX_WEIGHTS_NAME, TF2_WEIGHTS_NAME, TF_WEIGHTS_NAME = "flax_model.msgpack", "tf_model.h5", "model.ckpt"
NO_TEXT, NO_MODELS, PYTORCH = "", list[str](), "pt"
