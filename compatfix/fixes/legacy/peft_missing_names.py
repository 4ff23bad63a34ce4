"""PEFT declares no floor on transformers, and a low one on accelerate, yet imports their newer names."""

from compatfix.core.fix import CLASH, Fix
from compatfix.core.versions import Span

FIX = Fix(
    id="peft-missing-names",
    severity="crash",
    summary="PEFT and transformers or accelerate are too far apart, so neither PEFT nor Trainer can be used.",
    symptom="\"cannot import name 'EncoderDecoderCache' from 'transformers'\", or the same for 'clear_device_cache' or "
    "'PeftMixedModel', or \"No module named 'transformers.modeling_layers'\".",
    errors=[
        "cannot import name EncoderDecoderCache",
        "cannot import name clear_device_cache",
        "cannot import name PeftMixedModel",
        "No module named transformers.modeling_layers",
    ],
    remedy="There is no patch, because PEFT needs features that the older package does not have.",
    advice="Upgrade or downgrade one package to the release that doctor names.",
    upstream="https://github.com/huggingface/peft/issues/2292",
    affects=(
        {"peft": Span("0.14.0"), "transformers": Span(fixed="4.43.0")},
        {"peft": Span("0.15.0"), "accelerate": Span(fixed="0.32.0")},
        {"peft": Span("0.18.0", "0.18.1"), "transformers": Span(fixed="4.52.0")},
        {"peft": Span(fixed="0.7.0"), "transformers": Span("5.0.0")},
    ),
    bites_if=[["always"]],
    hooks=(),
    kind=CLASH,
)
