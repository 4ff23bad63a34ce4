"""The pipelines that transformers 5 has removed. They are built on upstream's `Pipeline`."""

from __future__ import annotations

import re
from importlib import import_module

_T5 = ("google-t5/t5-base", "a9723ea")
_SEQ2SEQ = "AutoModelForSeq2SeqLM"
# By task: the module and class here, the class of models, and the default model.
TASKS = {
    "text2text-generation": ("generating:Text2TextGenerationPipeline", _SEQ2SEQ, _T5),
    "summarization": ("generating:SummarizationPipeline", _SEQ2SEQ, ("sshleifer/distilbart-cnn-12-6", "a4f8f3e")),
    "translation": ("generating:TranslationPipeline", _SEQ2SEQ, _T5),
    "image-to-text": (
        "captioning:ImageToTextPipeline",
        "AutoModelForImageTextToText",
        ("ydshieh/vit-gpt2-coco-en", "5bebf1e"),
    ),
    "question-answering": (
        "answering:QuestionAnsweringPipeline",
        "AutoModelForQuestionAnswering",
        ("distilbert/distilbert-base-cased-distilled-squad", "564e9b5"),
    ),
}


def family(task: str) -> str | None:
    """The key of TASKS. `translation_en_to_de` also names its languages."""
    name = "translation" if re.fullmatch("translation_[^_]+_to_[^_]+", task) else task
    return name if name in TASKS else None


def entry(task: str) -> dict[str, object]:
    """For upstream's table of tasks."""
    implementation, models, default = TASKS[task]
    module, _, cls = implementation.partition(":")
    pairs = {("en", other): {"model": default} for other in ("fr", "de", "ro")}
    return {
        "impl": getattr(import_module(f"{__name__}.{module}"), cls),
        "pt": (getattr(import_module("transformers"), models),),
        "default": pairs if task == "translation" else {"model": default},
        "type": "multimodal" if task == "image-to-text" else "text",
        "restored": True,
    }
