"""What model code imported or inherited to build its layers."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Optional, TypedDict

import torch

from compatfix.core.protocols import Module, Tensor

# Upstream's decorators put these into docstrings, and nothing else reads them.
LLAMA_START_DOCSTRING = "\n    A model with Llama's architecture. `config` holds its settings.\n"
LLAMA_INPUTS_DOCSTRING = "\n    Args:\n        input_ids: See `LlamaModel.forward` for this and the other arguments.\n"
_CONFIG_FOR_DOC = "LlamaConfig"

# Each of these added itself to ALL_LAYERNORM_LAYERS in 4.52, when its module was imported.
_NORMS = """
    ChameleonRMSNorm CohereLayerNorm GraniteMoeRMSNorm IdeficsRMSNorm LlamaRMSNorm LongT5LayerNorm MegaSequenceNorm
    MoshiRMSNorm NemotronLayerNorm1P Olmo2RMSNorm OlmoeRMSNorm Pix2StructLayerNorm Pop2PianoLayerNorm
    RecurrentGemmaRMSNorm SwitchTransformersLayerNorm T5LayerNorm ZambaRMSNorm
"""


class _Registered(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        from transformers.pytorch_utils import ALL_LAYERNORM_LAYERS as added  # which model code still appends to

        upstream = (parent.__name__ for parent in subclass.__mro__ if parent.__module__.startswith("transformers."))
        others = tuple(one for one in added if one is not cls)
        return not set(_NORMS.split()).isdisjoint(upstream) or issubclass(subclass, others)

    def __instancecheck__(cls, instance: object) -> bool:
        return issubclass(type(instance), cls)


class RegisteredNorm(metaclass=_Registered):
    """Stands for all those classes in `isinstance`, so that their modules need not be imported."""


ALL_LAYERNORM_LAYERS = [torch.nn.LayerNorm, RegisteredNorm]


class LossKwargs(TypedDict, total=False):
    """The keywords that Trainer passes to `forward` for the loss."""

    num_items_in_batch: Optional[Tensor]  # noqa: UP045


def default_rope(config: Any, device: Any = None, seq_len: int | None = None) -> tuple[Tensor, float]:
    """The inverse frequencies of rotary embeddings without scaling, and the factor for cosine and sine."""
    settings = {**vars(config), **(getattr(config, "rope_parameters", None) or {})}
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    width = int(width * (settings.get("partial_rotary_factor") or 1.0))
    return 1.0 / settings["rope_theta"] ** (torch.arange(0, width, 2, dtype=torch.float, device=device) / width), 1.0


def _tie_or_clone_weights(self: Module, output_embeddings: Any, input_embeddings: Any) -> None:
    weight = input_embeddings.weight
    output_embeddings.weight = (
        torch.nn.Parameter(weight.clone()) if getattr(self.config, "torchscript", False) else weight
    )
    if (bias := getattr(output_embeddings, "bias", None)) is not None:
        bias.data = torch.nn.functional.pad(bias.data, (0, len(weight) - len(bias)))
    if hasattr(output_embeddings, "out_features") and hasattr(input_embeddings, "num_embeddings"):
        output_embeddings.out_features = input_embeddings.num_embeddings


def prune_conv1d_layer(layer: Any, index: Tensor, dim: int = 1) -> Any:
    """A Conv1D with only these outputs, or with only these inputs if `dim` is 0."""
    index = index.to(layer.weight.device)
    weight = layer.weight.detach().index_select(dim, index)
    pruned = type(layer)(weight.shape[1], weight.shape[0])
    pruned.weight.data, pruned.bias.data = weight, layer.bias.detach()[index if dim else ...].clone()
    return pruned


def isin_mps_friendly(elements: Tensor, test_elements: Tensor) -> Tensor:
    """It differed from torch's only on Apple's GPUs before torch 2.4."""
    return torch.isin(elements, test_elements)


def get_device_map(n_layers: int, devices: Sequence[int]) -> dict[int, list[int]]:
    """Consecutive layers for each device."""
    size = math.ceil(n_layers / len(devices))
    starts = range(0, n_layers, size)
    return {device: list(range(start, min(start + size, n_layers))) for device, start in zip(devices, starts)}


def assert_device_map(device_map: Mapping[int, Sequence[int]], num_blocks: int) -> None:
    """Raise unless every layer is on exactly one device."""
    placed = sorted(layer for layers in device_map.values() for layer in layers)
    if placed != list(range(num_blocks)):
        raise ValueError(f"device_map must list each of the {num_blocks} layers once, but lists {placed}")
