"""Text to text, with an encoder-decoder model."""

from __future__ import annotations

import copy
import enum
from collections.abc import Mapping
from functools import partial
from typing import Any

from transformers.pipelines.base import Pipeline

from compatfix.core import messages
from compatfix.core.protocols import Tensor

Options = dict[str, Any]


class ReturnType(enum.Enum):
    """What a result holds."""

    TENSORS = 0
    TEXT = 1


def given(**options: object) -> Options:
    """Those that are not None."""
    return {name: value for name, value in options.items() if value is not None}


class Generating(Pipeline):
    """A call's settings come first, then the config's for the task, and the model's. The default length is 256."""

    _load_processor: bool | None = False
    _load_image_processor = _load_feature_extractor = _load_video_processor = False
    _load_tokenizer = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for name in ("local_files_only", "cache_dir"):  # `pipeline()` passes them on, after it has used them
            kwargs.pop(name, None)
        super().__init__(*args, **kwargs)
        of_task = dict((getattr(self.model.config, "task_specific_params", None) or {}).get(self.task, {}))
        self.prefix = of_task.pop("prefix", getattr(self.model.config, "prefix", None))
        self.generation_config = copy.deepcopy(self.model.generation_config)
        has_length = self.generation_config.max_length not in (None, 20) or self.generation_config.max_new_tokens
        vars(self.generation_config).update({} if has_length else {"max_new_tokens": 256}, **of_task)
        if self.generation_config.pad_token_id is None:
            self.generation_config.pad_token_id = getattr(self.tokenizer, "pad_token_id", None)

    def generate(self, inputs: Mapping[str, Tensor], options: Options) -> Tensor:
        """The ids of each sequence, with a row for each input."""
        if "generation_config" not in options:
            config = copy.deepcopy(self.generation_config)
            if options.get("max_length") and self.model.generation_config.max_new_tokens is None:
                config.max_new_tokens = None
            options = {**config.update(**options), "generation_config": config}
            config.max_length = None if config.max_new_tokens else config.max_length  # upstream would warn of both
        return self.model.generate(**inputs, **options)


class Text2TextGenerationPipeline(Generating):
    """Gives `[{"generated_text": ...}]`."""

    return_name = "generated"

    def _sanitize_parameters(self, **options: Any) -> tuple[Options, Options, Options]:
        reading = given(**{name: options.pop(name, None) for name in ("truncation", "src_lang", "tgt_lang")})
        as_ids, kind = options.pop("return_tensors", None), options.pop("return_type", None)
        options.pop("return_text", None)
        if stop := options.pop("stop_sequence", None):
            options["eos_token_id"] = self.tokenizer.encode(stop, add_special_tokens=False)[0]
        if options.get("assistant_tokenizer"):
            options["tokenizer"] = self.tokenizer
        as_ids = kind.name == "TENSORS" if kind is not None else as_ids
        return reading, options, given(as_ids=as_ids, cleans=options.pop("clean_up_tokenization_spaces", None))

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        results = super().__call__(inputs, *args, **kwargs)
        are_texts = isinstance(inputs, list) and all(isinstance(text, str) for text in inputs)
        return [result[0] for result in results] if are_texts and set(map(len, results)) == {1} else results

    def preprocess(self, texts: str | list[str], truncation: object = False, **languages: str) -> Options:
        if not isinstance(texts, (str, list)):
            raise TypeError(f"the pipeline takes a text or a list of texts, not {type(texts).__name__}")
        is_batch, prefix = isinstance(texts, list), self.prefix or ""
        whole = [prefix + text for text in texts] if is_batch else f"{prefix}{texts}"
        inputs = self.tokenizer(whole, padding=is_batch, truncation=truncation, return_tensors="pt")
        return {name: tensor for name, tensor in inputs.items() if name != "token_type_ids"}

    def _forward(self, inputs: Options, **options: Any) -> Options:
        if not options.keys() & {"num_beams", "generation_config"} and self.generation_config.num_beams != 4:
            messages.say_once(
                f"the {self.task} pipeline takes the model's num_beams, as transformers did up to 4.51. For the "
                "results of 4.52 to 4.57, pass num_beams=4."
            )
        ids = self.generate(inputs, options)
        return {"output_ids": ids.unflatten(0, (len(inputs["input_ids"]), -1))}

    def postprocess(self, outputs: Options, as_ids: bool = False, cleans: bool = False) -> list[Options]:
        if as_ids:
            return [{f"{self.return_name}_token_ids": ids} for ids in outputs["output_ids"][0]]
        decode = partial(self.tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=cleans)
        return [{f"{self.return_name}_text": decode(ids)} for ids in outputs["output_ids"][0]]


class SummarizationPipeline(Text2TextGenerationPipeline):
    """Gives `[{"summary_text": ...}]`."""

    return_name = "summary"


class TranslationPipeline(Text2TextGenerationPipeline):
    """Gives `[{"translation_text": ...}]`. A multilingual tokenizer is told `src_lang` and `tgt_lang`."""

    return_name = "translation"

    def preprocess(self, texts: str | list[str], truncation: object = False, **languages: str) -> Options:
        if not hasattr(self.tokenizer, "_build_translation_inputs"):
            return super().preprocess(texts, truncation)
        named = dict(zip(("src_lang", "tgt_lang"), self.task.split("_")[1::2]))
        languages = {"src_lang": "", "tgt_lang": "", **named, **languages}
        asked = {name: language or None for name, language in languages.items()}
        return dict(
            self.tokenizer._build_translation_inputs(texts, return_tensors="pt", truncation=truncation, **asked)
        )

    def _forward(self, inputs: Options, **options: Any) -> Options:
        if (first := inputs.pop("forced_bos_token_id", None)) is not None:  # a batch has one for each text
            options.setdefault("forced_bos_token_id", first[0] if isinstance(first, list) else first)
        return super()._forward(inputs, **options)
