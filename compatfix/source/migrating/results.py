"""The calls that now mean something else. Each rule spells the old meaning out, or says what to check."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Collection, Iterator

from compatfix.core.versions import Span
from compatfix.legacy import meanings, names
from compatfix.legacy.restored.pipelines import TASKS
from compatfix.source.migrating.changes import CallEdit, Proposal, constant, is_open, keywords, literal
from compatfix.source.migrating.context import File
from compatfix.source.names import TOKENIZER, Class, dotted

_MODEL = re.compile(r"AutoModel\w*|\w+(Model|For[A-Z]\w*|LMHead\w*|WithProjection)")
_LENGTHS = {"max_length", "max_new_tokens", "generation_config"}
_GENERATING = ("text-generation", "text2text-generation", "summarization", "translation")
_IMAGE_TASK = re.compile("image|object-detection|depth-estimation|mask-generation")
_IN_ANY_ORDER = ("sorted", "max", "min", "sum", "set", "dict", "len")
Rule = Callable[[ast.Call, File], Iterator[Proposal]]


def _method(call: ast.Call) -> str:
    return call.func.attr if isinstance(call.func, ast.Attribute) else ""


def _adding(
    call: ast.Call, file: File, name: str, value: object, why: str, unless: Collection[str] = ()
) -> Iterator[Proposal]:
    """A keyword that the call leaves out. What it unpacks may hold it."""
    if {name, *unless}.isdisjoint(keyword for keyword, _, _ in file.names.keywords(call)):
        spelled = f"{name}={literal(value)}"
        if is_open(call):
            yield f"{why}. Pass {spelled}, unless the unpacked keywords decide it.", None
        else:
            yield f"{why}, so it gets {spelled}", CallEdit(add={name: literal(value)})


def _is_pipeline(call: ast.Call, file: File) -> bool:
    return file.names.upstream_path(call.func) in ("transformers.pipeline", "transformers.pipelines.pipeline")


def _task(call: ast.Call) -> str:
    return str(constant(call.args[0] if call.args else keywords(call).get("task"), ""))


def dtype(call: ast.Call, file: File) -> Iterator[Proposal]:
    """The old default was float32, and float16 for a quantized model."""
    way, given = "pipeline" if _is_pipeline(call, file) else _method(call), keywords(call)
    if way not in meanings.CHECKPOINTS_DTYPE or not file.crosses(meanings.CHECKPOINTS_DTYPE[way]):
        return
    if way == "pipeline":
        model = call.args[1] if len(call.args) > 1 else given.get("model")
        if file.names.instance_of(model) or "dtype" in ast.dump(given.get("model_kwargs", ast.Pass())):
            return
    else:
        made = file.names.class_of(getattr(call.func, "value", None))
        is_wrapper = made and re.search("^Peft|ValueHead", made.upstream)
        if not made or is_wrapper or not (_MODEL.fullmatch(made.upstream)):
            return
    why, name = (
        "the model now takes its checkpoint's dtype",
        "dtype" if Span("4.56.0").covers(file.new["transformers"]) else "torch_dtype",
    )
    switches = [
        constant(given[switch]) for switch in ("load_in_8bit", "load_in_4bit", "quantization_config") if switch in given
    ]
    is_certain = all(switch is not ... for switch in switches) or _is_made_here(given.get("quantization_config"), file)
    old = "float16" if any(switches) else "float32"
    if unset := [keyword for keyword in ("torch_dtype", "dtype") if constant(given.get(keyword)) is None]:
        yield f"{why}, so it gets {name}={old!r}", CallEdit(drop=unset, add={name: literal(old)})
    elif given.keys() & {"torch_dtype", "dtype"}:
        return
    elif not is_certain or file.calls_of("torch.set_default_dtype"):
        yield f"{why}. Pass {name}: it was torch's default, or float16 for a quantized model.", None
    else:
        yield from _adding(call, file, name, old, why, ("torch_dtype", "dtype"))


def _is_made_here(node: ast.AST | None, file: File) -> bool:
    values = file.names.values.get(dotted(node), [node])
    return all(isinstance(value, ast.Call) for value in values) and bool(file.names.instance_of(node))


def defaults(call: ast.Call, file: File) -> Iterator[Proposal]:
    """Of TrainingArguments and TRL's configs. A class of the user's may have its own."""
    cls, seen = file.names.upstream_path(call.func).rpartition(".")[2], set[str]()
    rows = [row for row in meanings.DEFAULTS if cls in row.classes]
    if any(not file.old.get(row.package) for row in rows):
        yield f"{cls} has other defaults in each release of TRL. Give --from the file with your old pins.", None
    for row in rows:
        if row.keyword not in seen and file.crosses(row.since, row.package):
            seen.add(row.keyword)
            yield from _adding(
                call, file, row.keyword, row.old, f"the default changed in {row.package} {row.since}", row.unless
            )
    if cls in meanings.PREPARATION and file.crosses((change := meanings.PREPARATION[cls])[0], "trl"):
        yield (
            f"from TRL {change[0]} {cls} prepares examples otherwise: {change[1]}. Compare with `compatfix try`.",
            None,
        )
    parsed = (file.names.class_of(part) for given in call.args[:1] for part in getattr(given, "elts", [given]))
    for made in filter(None, parsed if cls in ("HfArgumentParser", "TrlParser") else ()):
        rows = [
            row for row in meanings.DEFAULTS if made.upstream in row.classes and file.crosses(row.since, row.package)
        ]
        if old := {row.keyword: row.old for row in reversed(rows)}:
            flags = " ".join(f"--{name} {value}" for name, value in old.items())
            yield f"{made.upstream} comes from the command line. For the old defaults, pass {flags}.", None


def chat(call: ast.Call, file: File) -> Iterator[Proposal]:
    """A processor's method has not changed."""
    is_text = constant(keywords(call).get("tokenize")) is False
    if _method(call) != "apply_chat_template" or is_text or not file.crosses(meanings.CHAT_GIVES_A_DICT):
        return
    why = "a tokenizer's apply_chat_template now returns a dict"
    if (receiver := file.receiver(call)) == TOKENIZER:
        yield from _adding(call, file, "return_dict", False, why)
    elif not receiver and "return_dict" not in keywords(call) and not file.names.upstream_path(call.func):
        yield f"{why}. If this is a tokenizer, pass return_dict=False.", None


def features(call: ast.Call, file: File) -> Iterator[Proposal]:
    """`get_image_features` and `get_text_features`."""
    is_done = getattr(file.parents[call], "attr", "") == "pooler_output"
    if (
        re.fullmatch("get_(image|text|audio|video)_features", _method(call))
        and not is_done
        and file.crosses(meanings.FEATURES_ARE_AN_OUTPUT)
    ):
        why = f"{_method(call)} now returns an output, not a tensor"
        if file.receiver(call) in meanings.DUAL_ENCODERS and "return_dict" not in keywords(call):
            yield f"{why}, so its pooler_output is taken", CallEdit(suffix=".pooler_output")
        else:
            yield f"{why}. For a model like CLIP, add .pooler_output.", None


def _is_read_in_any_order(use: ast.AST, file: File) -> bool:
    """Whether the labels of a result go straight into something that ignores their order."""
    parent = file.parents[use]
    if not isinstance(parent, ast.Subscript):  # which takes one text's labels
        return False
    reader = file.parents[parent]
    reader = file.parents[reader] if isinstance(reader, ast.comprehension) else reader
    reader = file.parents[reader] if isinstance(reader, (ast.GeneratorExp, ast.ListComp)) else reader
    return isinstance(reader, (ast.DictComp, ast.SetComp)) or dotted(getattr(reader, "func", None)) in _IN_ANY_ORDER


def _all_scores(call: ast.Call, file: File) -> Proposal:
    wants_all, name = constant(keywords(call)["return_all_scores"]), file.variable_of(call)
    uses = file.calls_of(name)
    mentions = (
        sum(dotted(node) == name for node in file.nodes if isinstance(getattr(node, "ctx", None), ast.Load))
        if name
        else -1
    )
    if wants_all is False or "top_k" in keywords(call):
        return "return_all_scores has no effect, and is left out", CallEdit(drop=["return_all_scores"])
    if wants_all is True and len(uses) == mentions and all(_is_read_in_any_order(use, file) for use in uses):
        return "return_all_scores is now top_k=None", CallEdit(drop=["return_all_scores"], add={"top_k": literal(None)})
    return (
        "return_all_scores is ignored now. top_k=None gives all labels, but sorted by score. apply() restores it.",
        None,
    )


def pipelines(call: ast.Call, file: File) -> Iterator[Proposal]:
    """Their tasks, keywords and defaults."""
    given, is_pipeline = keywords(call), _is_pipeline(call, file)
    is_ours = is_pipeline or file.names.upstream_path(call.func).endswith("Pipeline")
    if "return_all_scores" in given and file.crosses("5.0.0") and (is_ours or "transformers" in file.names.packages):
        yield _all_scores(call, file) if is_ours else ("return_all_scores is ignored now. Use top_k=None.", None)
    if not is_ours:
        return
    task = "translation" if _task(call).startswith("translation_") else _task(call)
    if task in meanings.REMOVED_TASKS and file.crosses(since := meanings.REMOVED_TASKS[task]):
        restored = " apply() restores it." if task in TASKS else ""
        yield f"the task {task} was removed in transformers {since}. Call the model yourself.{restored}", None
    if file.crosses("5.0.0") and constant(given.get("framework")) == "pt":
        yield "framework has no effect, and is left out", CallEdit(drop=["framework"])
    if file.crosses("5.0.0") and "use_auth_token" in given:
        yield "use_auth_token is now token", CallEdit(rename={"use_auth_token": "token"})
    if file.crosses("5.0.0") and (old := given.keys() & {"grouped_entities", "ignore_subwords"}):
        values = {name: constant(given[name]) for name in old}
        strategy = (
            ("first" if values.get("ignore_subwords") else "simple") if values.get("grouped_entities") else "none"
        )
        edit = CallEdit(drop={*old, "aggregation_strategy"}, add={"aggregation_strategy": literal(strategy)})
        yield f"{min(old)} is now aggregation_strategy", None if ... in values.values() else edit
    if task == "text-generation" and file.crosses(meanings.PIPELINES_SAMPLE):
        settings = [given.keys() | keywords(use).keys() for use in file.calls_of(file.variable_of(call))] or [
            set(given)
        ]
        is_greedy = [
            {**given, **keywords(use)}.get("do_sample") for use in file.calls_of(file.variable_of(call)) or [call]
        ]
        if not all(
            named & _LENGTHS and "do_sample" in named and (constant(samples) is False or "temperature" in named)
            for named, samples in zip(settings, is_greedy)
        ):
            yield (
                "this pipeline now samples 256 tokens at a temperature of 0.7. Pass do_sample, temperature "
                "and a length.",
                None,
            )


def pipeline_length(call: ast.Call, file: File) -> Iterator[Proposal]:
    """Some releases let the pipeline's default of 256 new tokens win over `max_length`."""
    was_ignored = file.crosses(meanings.PIPELINES_HEED_MAX_LENGTH) and not file.crosses(meanings.PIPELINES_SAMPLE)
    given, made = keywords(call), file.names.values.get(dotted(call.func), [call.func])
    if was_ignored and given.keys() & _LENGTHS == {"max_length"}:
        pipes = [pipe for pipe in made if isinstance(pipe, ast.Call) and _is_pipeline(pipe, file)]
        if any(_task(pipe).startswith(_GENERATING) and "max_new_tokens" not in keywords(pipe) for pipe in pipes):
            yield (
                "this pipeline ignored max_length, and now heeds it. For the old length, pass max_new_tokens=256.",
                None,
            )


def image_processors(call: ast.Call, file: File) -> Iterator[Proposal]:
    """The default now resizes with torchvision, whose pixels differ a little from Pillow's."""
    cls = file.names.upstream_path(getattr(call.func, "value", None)).rpartition(".")[2]
    why = "images are now resized by torchvision"

    def has_new_default(*choosing: str) -> bool:
        return keywords(call).keys().isdisjoint(choosing) and file.crosses(meanings.FAST_IMAGE_PROCESSORS)

    # A pipeline's use_fast is for its tokenizer.
    if _is_pipeline(call, file) and _IMAGE_TASK.search(_task(call)) and has_new_default("image_processor", "processor"):
        yield f"{why}, if it is installed. For the old pixels, pass an image_processor with use_fast=False.", None
    if _method(call) != "from_pretrained":
        return
    if cls.endswith("Processor") and not cls.endswith("ImageProcessor"):
        takes_images = any("images" in keywords(use) for use in file.calls_of(file.variable_of(call)))
        if takes_images and has_new_default("use_fast", "backend"):
            yield f"{why}, if it is installed. For the old pixels, replace its image_processor by the Pil class.", None
    elif cls == "AutoImageProcessor":
        if file.crosses(meanings.FAST_IMAGE_PROCESSORS):
            yield from _adding(call, file, "use_fast", False, why, ("backend",))
    elif cls == "AutoFeatureExtractor":
        is_for_audio = any(
            "sampling_rate" in (getattr(node, "arg", ""), getattr(node, "attr", "")) for node in file.nodes
        )
        if not is_for_audio and file.crosses(meanings.FEATURE_EXTRACTORS_ARE_FOR_AUDIO):
            yield f"{cls} is now for audio only. For images, use AutoImageProcessor with use_fast=False.", None
    elif file.crosses(meanings.PILLOW_HAS_ITS_OWN_CLASSES) and (new := _image_processor(cls)):
        yield f"{why}, if it is installed. For the old pixels, use {new}Pil.", None


def _image_processor(cls: str) -> str:
    """Today's name of a model's own class for images, which may have been a feature extractor."""
    targets = (row.target for row in names.history(f"transformers:{cls}"))
    new = next(targets, cls).rpartition(":")[2]
    return new if new.endswith("ImageProcessor") and new != "BaseImageProcessor" else ""


def unproved(call: ast.Call, file: File) -> Iterator[Proposal]:
    """Where the old meaning depends on values that only a run has."""
    method, given, first = _method(call), keywords(call), next(iter(call.args), None)
    is_row = isinstance(first, ast.Subscript) and isinstance(
        constant(getattr(first.slice, "elts", [first.slice])[0]), int
    )
    is_one = is_row or (
        isinstance(first, ast.Call) and _method(first) == "encode" and "return_tensors" not in keywords(first)
    )
    if method == "batch_decode" and is_one and file.crosses(meanings.BATCH_DECODE_IS_DECODE):
        yield (
            "batch_decode of one sequence gave a text for each token, and now gives "
            "one text. Pass [[id] for id in ids].",
            None,
        )
    is_model = method == "generate" and _MODEL.fullmatch(file.receiver(call))
    if is_model and not given.keys() & _LENGTHS and file.crosses(meanings.LENGTH_IS_OF_NEW_TOKENS):
        yield (
            "without a length, generate now makes 20 new tokens, not 20 in all. Pass max_length or max_new_tokens.",
            None,
        )
    wants_maps = constant(given.get("output_attentions")) is True and method != "from_pretrained"
    if wants_maps and file.crosses(meanings.NO_MAPS_UNDER_SDPA) and "eager" not in file.texts:
        yield (
            'under SDPA there are no attention maps now. Load with attn_implementation="eager". apply() restores them.',
            None,
        )
    if (
        method == "register_forward_hook"
        and file.crosses(meanings.LAYERS_GIVE_A_TENSOR)
        and _takes_first_output(first, file)
    ):
        yield (
            "a decoder layer now returns a tensor, so output[0] in this hook would be the first example. "
            "Check its type.",
            None,
        )
    is_column = isinstance(first, ast.Subscript) and isinstance(constant(first.slice), str) and _is_dataset(first, file)
    if is_column and file.names.instance_of(call.func) == Class(TOKENIZER) and file.crosses("4.53.0"):  # of its time
        yield "from datasets 4.0 a column is no list, and tokenizers refuse it. Pass list(...). apply() takes it.", None


def _is_dataset(node: ast.AST, file: File) -> bool:
    while isinstance(node, ast.Subscript) and isinstance(constant(node.slice), str):  # a split
        node = node.value
    made = (value.func for value in file.names.values.get(dotted(node), ()) if isinstance(value, ast.Call))
    return any(path.startswith("datasets.") for function in made for path in file.names.paths(function))


def _takes_first_output(hook: ast.AST | None, file: File) -> bool:
    """The hook may be a lambda, a function, or what a function makes."""
    name = dotted(hook.func if isinstance(hook, ast.Call) else hook).rpartition(".")[2]
    roots = (
        [hook]
        if isinstance(hook, ast.Lambda)
        else [node for node in file.nodes if isinstance(node, ast.FunctionDef) and node.name == name]
    )
    for function in (
        node for root in roots for node in ast.walk(root) if isinstance(node, (ast.Lambda, ast.FunctionDef))
    ):
        output, inner = [parameter.arg for parameter in function.args.args][-1:], list(ast.walk(function))
        checks = any(dotted(node) == "isinstance" for node in inner)
        if not checks and any(
            isinstance(node, ast.Subscript) and [dotted(node.value)] == output and constant(node.slice) == 0
            for node in inner
        ):
            return True
    return False


RULES: tuple[Rule, ...] = (dtype, defaults, chat, features, pipelines, pipeline_length, image_processors, unproved)
