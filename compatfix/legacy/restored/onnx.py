"""The base classes of ONNX export. Many config files subclass them beside their config, and never use the subclass."""

from __future__ import annotations

from typing import NoReturn

from compatfix.errors import CompatfixError


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    raise CompatfixError(
        'transformers 5.0.0 removed its ONNX export. Export with the optimum package, or install "transformers<5.0.0".'
    )


class OnnxConfig:
    """It can be subclassed. Making an instance raises an error."""

    __new__ = from_model_config = with_past = _refuse


class OnnxConfigWithPast(OnnxConfig):
    """The same, for decoders."""


class OnnxSeq2SeqConfigWithPast(OnnxConfigWithPast):
    """The same, for encoder-decoders."""


class PatchingSpec:
    """The same, for an operation that is replaced during the export."""

    __new__ = _refuse


def compute_effective_axis_dimension(dimension: int, fixed_dimension: int, num_token_to_add: int = 0) -> int:
    """The size of an axis of the dummy input. A dynamic axis gets the fixed size."""
    return (dimension if dimension > 0 else fixed_dimension) - num_token_to_add
