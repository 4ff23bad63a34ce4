"""Image to text."""

from __future__ import annotations

from typing import Any

import torch
from transformers import ImageTextToTextPipeline
from transformers.image_utils import load_image

from compatfix.legacy.restored.pipelines.generating import Generating, Options, given


class ImageToTextPipeline(Generating):
    """Gives `[{"generated_text": ...}]`. Later releases take this task for image-text-to-text, which a call with
    `text` or a chat still gets.
    """

    _load_processor, _load_image_processor = None, True

    def _sanitize_parameters(
        self, prompt: str | None = None, timeout: float | None = None, **options: Any
    ) -> tuple[Options, Options, Options]:
        return given(prompt=prompt, timeout=timeout), {**(options.pop("generate_kwargs", None) or {}), **options}, {}

    def __call__(self, inputs: Any = None, **kwargs: Any) -> Any:
        inputs = kwargs.pop("images", inputs)
        first = inputs[0] if isinstance(inputs, list) and inputs else inputs
        if "text" in kwargs or isinstance(first, (dict, list)):
            later = ImageTextToTextPipeline(
                self.model, processor=self.processor, device=self.device, **self._forward_params
            )
            return later(inputs, **kwargs)
        return super().__call__(inputs, **kwargs)

    def preprocess(self, image: Any, prompt: str | None = None, timeout: float | None = None) -> Options:
        kind, picture = self.model.config.model_type, load_image(image, timeout=timeout)
        if prompt is not None and kind == "vision-encoder-decoder":
            raise ValueError(f"a model of the type {kind} takes no prompt")
        header = given(header_text=prompt) if kind == "pix2struct" else {}
        inputs = dict(self.image_processor(images=picture, return_tensors="pt", **header).to(self.dtype))
        if prompt is not None and kind == "git":
            ids = self.tokenizer.encode(prompt, add_special_tokens=False)
            inputs["input_ids"] = torch.tensor([[self.tokenizer.cls_token_id, *ids]])
        elif prompt is not None and not header:
            inputs.update(self.tokenizer(prompt, return_tensors="pt"))
        return inputs

    def _forward(self, inputs: Options, **options: Any) -> Options:
        ids = self.generate(inputs, options)
        return {"output_ids": ids.unflatten(0, (len(next(iter(inputs.values()))), -1))}

    def postprocess(self, outputs: Options) -> list[Options]:
        return [
            {"generated_text": self.tokenizer.decode(ids, skip_special_tokens=True)} for ids in outputs["output_ids"][0]
        ]
