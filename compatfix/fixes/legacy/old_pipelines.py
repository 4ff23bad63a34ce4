"""The tasks and keywords that `pipeline` has lost. The classes are in `legacy/restored/pipelines`."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from compatfix.core import gate, messages
from compatfix.core.calls import ABSENT, CONTRADICTS, RAISES, Call, Edit
from compatfix.core.fix import OLD_CODE, Fix, Hook
from compatfix.core.patching import Patcher
from compatfix.core.versions import Span
from compatfix.errors import OldArgumentError

_ID = "old-pipelines"
_MODULE = "transformers.pipelines"


def _check_task(stock: Callable[..., Any], registry: Any, /, task: str) -> Any:
    from compatfix.legacy.restored import pipelines

    name = pipelines.family(task)
    if not registry.supported_tasks.get(task if task in registry.supported_tasks else name, {}).get("restored"):
        return stock(registry, task)
    messages.helped(_ID, RAISES)
    return name, registry.supported_tasks[name], tuple(task.split("_")[1::2]) or None


def _keep_task(stock: Callable[[str], str], /, task: str) -> str:
    from compatfix.legacy.restored import pipelines

    return task if pipelines.family(task) else stock(task)


def _translate_keywords(call: Call) -> Edit | None:
    """Upstream would hand them to the tokenizer or to `generate`."""
    old = {name: call.kwargs[name] for name in call.kwargs.keys() & {"framework", "modelcard", "use_auth_token"}}
    if old.get("framework") not in (None, "pt"):
        raise OldArgumentError(f"transformers 5 has only PyTorch, so it cannot honour framework={old['framework']!r}")
    token = {"token": old["use_auth_token"]} if old.get("use_auth_token") and not call["token"] else {}
    return Edit(RAISES, arguments={**dict.fromkeys(old, ABSENT), **token}) if old else None


def _with_all_scores(stock: Callable[..., Any], pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
    """With the order of the labels and the nesting that the keyword gave, which `top_k=None` does not have."""
    wants_all = kwargs.pop("return_all_scores", None)
    reading, running, choosing = stock(pipeline, *args, **kwargs)
    if wants_all is not None and "top_k" not in choosing:
        choosing["top_k"] = None if wants_all else 1
        messages.acted(_ID, proof=CONTRADICTS)
    return reading, running, choosing


def _aggregate(call: Call) -> Edit | None:
    if not (old := call.kwargs.keys() & {"grouped_entities", "ignore_subwords"}):
        return None
    grouped = "first" if call["ignore_subwords"] else "simple"
    return Edit(
        RAISES,
        arguments={
            **dict.fromkeys(old, ABSENT),
            "aggregation_strategy": grouped if call["grouped_entities"] else "none",
        },
    )


def _patch(patcher: Patcher, pipelines: ModuleType) -> None:
    from compatfix.legacy.restored.pipelines import TASKS, entry

    for task in (
        TASKS.keys() - pipelines.SUPPORTED_TASKS.keys()
    ):  # libraries look a task up there before they ask for it
        patcher.set(pipelines.SUPPORTED_TASKS, task, entry(task))
    patcher.wrap(type(pipelines.PIPELINE_REGISTRY), "check_task", _check_task, takes=("task",))
    patcher.wrap(
        pipelines, "pipeline", gate.reading_before(patcher, _translate_keywords), imported_in=("transformers",)
    )
    patcher.wrap(pipelines.Pipeline, "__init__", gate.reading_before(patcher, _translate_keywords))
    if hasattr(pipelines, "_resolve_deprecated_task"):
        patcher.wrap(pipelines, "_resolve_deprecated_task", _keep_task, takes=("task",))


FIX = Fix(
    id=_ID,
    severity="crash",
    summary=(
        "The pipelines for summarization, translation, question answering and captions are gone, with some keywords."
    ),
    symptom=(
        'KeyError: "Unknown task summarization", or "The task summarization has been removed". return_all_scores '
        "has no effect."
    ),
    remedy=("The five tasks are back, and return_all_scores, grouped_entities and framework are taken."),
    upstream="https://github.com/huggingface/transformers/blob/main/MIGRATION_GUIDE_V5.md#pipelines",
    affects=({"transformers": Span("5.0.0")},),
    hooks=(
        Hook(_MODULE, _patch),
        gate.around(f"{_MODULE}.text_classification:TextClassificationPipeline._sanitize_parameters", _with_all_scores),
        gate.before(f"{_MODULE}.token_classification:TokenClassificationPipeline._sanitize_parameters", _aggregate),
    ),
    kind=OLD_CODE,
    errors=[
        "KeyError: translation",
        *(
            f"{start} {task}"
            for start in ("Unknown task", "The task")
            for task in ("summarization", "translation", "text2text-generation", "question-answering", "image-to-text")
        ),
        "argument grouped_entities",
        "argument ignore_subwords",
        "return_all_scores",
        "argument framework",
        "You must provide text for this pipeline",
    ],
    bites_if=[["old-code"]],
)
