"""Why a call differs between two runs, likeliest first, and what restores A's result."""

from __future__ import annotations

from collections.abc import Iterator

from compatfix.comparing import causes, reach
from compatfix.comparing.calls import Entry, matching
from compatfix.comparing.calls.matching import Pair
from compatfix.comparing.causes import DIRECT, POSSIBLE, SEEN, Cause
from compatfix.comparing.comparing import Difference, Part
from compatfix.core.versions import Span
from compatfix.legacy import meanings

_RESTORING = {
    "tokenizer": "tokenizer.{} = {!r}",
    "model.generate": "{}={!r}",
    "config": "from_pretrained(..., {}={!r})",
}
_AS_A_SWITCH = {("training", False): "model.eval()", ("training", True): "model.train()"}


def of(parts: tuple[Part, Part], outcome: matching.Outcome) -> list[Cause]:
    """For runs that are the same: the settings of generation that other inputs could show."""
    found, pair = outcome.found, outcome.pair
    if found is None or pair is None:
        later = (cause for pair in outcome.agreed if pair[0]["what"] == "model.generate" for cause in _settings(pair))
        return list({cause.name: cause for cause in later}.values())
    if found.names == ("raised",):
        return list(causes.versions_of(*parts, ("transformers",)))
    listed = [*_changed_default(parts, pair, found), *_randomness(pair, found), *_inputs(pair), *_settings(pair)]
    for earlier in outcome.agreed[-1:] if pair[0]["what"] == "pipeline()" else ():
        listed += _settings(earlier) if earlier[0]["what"] == "model.generate" else ()
    loads = [load for load in outcome.agreed if all("weights" in call for call in load)]
    listed += _settings(loads[-1]) if loads and found.stage in ("outputs", "generation") else ()
    if not any(cause.rank == SEEN for cause in listed):
        faults = list(causes.faults(*parts, found, reach.FAULTS_OF_CALLS))
        fits, is_explained = _fitting(pair, found, loads), any(cause.rank < POSSIBLE for cause in listed)
        listed += [fault for fault in faults if fault.rank == SEEN] or [
            fault._replace(rank=DIRECT) if fits.get(fault.name) else fault
            for fault in faults
            if fits.get(fault.name, not is_explained)
        ]
    if not any(cause.rank < POSSIBLE for cause in listed):
        listed += causes.versions_of(*parts, ("transformers", "torch"))
    return sorted(listed, key=lambda cause: cause.rank)


def _fitting(pair: Pair, found: Difference, loads: list[Pair]) -> dict[str, bool]:
    """The known bugs whose condition the records show to be met, or not to be."""
    models = [call for load in (*loads, pair) for call in load if "weights" in call]
    is_limited = all(call["by_pipeline"] and ".max_length" in call.get("given", ()) for call in pair)
    lengths = {call.get("settings", {}).get("max_new_tokens") for call in pair}
    fits = {
        "pipeline-max-length": is_limited and len(lengths) > 1,
        "attention-maps": any(name.startswith(".attentions") for name in found.names),
    }
    if models and not any(call.get("is_own", True) for call in models):
        fits |= dict.fromkeys(("own-model-buffers", "own-model-init", "own-model-parameters"), False)
    if models and not any("rope_" in name for call in models for name in call["settings"]):
        fits |= dict.fromkeys(("rope-settings", "yarn-length"), False)
    return fits


def _changed_default(parts: tuple[Part, Part], pair: Pair, found: Difference) -> Iterator[Cause]:
    def changed(name: str, since: str, text: str, line: str, back: str = "") -> Iterator[Cause]:
        a, b = (Span(since).covers(part["packages"].get("transformers")) for part in parts)
        if a != b:
            sentence = f"in transformers {since.removesuffix('.0')}, {text}"
            yield Cause("changed default", name, a, b, sentence, line if b else back, SEEN)

    ours, what = pair[0], pair[0]["what"]
    has_other_type = found.names == ("",) and len({call["result"][""]["type"] for call in pair}) > 1
    if found.names == ("dtype",):
        keyword = "dtype" if Span("4.56.0").covers(parts[1]["packages"].get("transformers")) else "torch_dtype"
        line = f'{keyword}="{ours["dtype"]}"' if keyword == "dtype" else f"{keyword}=torch.{ours['dtype']}"
        given = [call.get("dtype_given") for call in pair]
        if {*given} <= {"None", "auto"} and (ours["by_pipeline"] or given[0] == given[1]):
            since = meanings.CHECKPOINTS_DTYPE["pipeline" if ours["by_pipeline"] else "from_pretrained"]
            yield from changed("dtype", since, "the default changed from float32 to the checkpoint's dtype", line, line)
        elif given[0] != given[1]:
            yield Cause(
                "setting", "dtype", given[0], given[1], f"dtype is {given[0]} in A and {given[1]} in B", line, SEEN
            )
    elif has_other_type and what == "tokenizer.apply_chat_template":
        text = "apply_chat_template began to return a dict"
        yield from changed("return_dict", meanings.CHAT_GIVES_A_DICT, text, "return_dict=False", "return_dict=True")
    elif has_other_type and what.endswith("_features"):
        text = f"{what} began to return an output object"
        yield from changed(what, meanings.FEATURES_ARE_AN_OUTPUT, text, f"{what}(...).pooler_output")
    elif what == "tokenizer.batch_decode" and found.names == ("",):
        text = "batch_decode began to take one sequence as one text"
        yield from changed(what, meanings.BATCH_DECODE_IS_DECODE, text, "[tokenizer.decode(token) for token in ids]")
    elif what == "pipeline()" and found.names == ("[0]",) and _has_all_labels(ours) != _has_all_labels(pair[1]):
        text = "pipelines began to ignore return_all_scores"
        line = "compatfix.apply(), or pipeline(..., top_k=None), which sorts the labels by score"
        if _has_all_labels(ours) != Span(meanings.ALL_SCORES_IGNORED).covers(parts[0]["packages"].get("transformers")):
            yield from changed("return_all_scores", meanings.ALL_SCORES_IGNORED, text, line, "return_all_scores=False")
    elif found.names == (".pixel_values",) and matching.other_input(pair) is None:
        text = "image processors began to resize with torchvision by default"
        loader = "" if "settings" in ours else "AutoImageProcessor."  # ViTImageProcessor and its like ignore use_fast
        slow, fast = (f"{loader}from_pretrained(..., use_fast={value})" for value in (False, True))
        yield from changed("use_fast", meanings.FAST_IMAGE_PROCESSORS, text, slow, fast)


def _has_all_labels(call: Entry) -> bool:
    return "[0][0].label" in call["result"]


def _randomness(pair: Pair, found: Difference) -> Iterator[Cause]:
    if found.redrawn:
        text = "these tensors are not in the checkpoint, and look randomly initialized from another seed or from none"
        advice = "call transformers.set_seed with the same number in both, before the model is loaded"
        yield Cause("randomness", "seed", None, None, text, advice, DIRECT)
    elif all("random" in call for call in pair) and pair[0]["random"] != pair[1]["random"]:
        a, b = (call["seed"] for call in pair)
        unseeded = "the call samples without a seed" if None in (a, b) else ""
        text = unseeded or ("the call samples, " + ("with other seeds" if a != b else "after other random numbers"))
        advice = "call transformers.set_seed with the same number in both, just before it"
        yield Cause("randomness", "seed", a, b, text, advice, DIRECT)


def _inputs(pair: Pair) -> Iterator[Cause]:
    if (path := matching.other_input(pair)) is None or path[1:] in pair[0].get("settings", ()):
        return
    a, b = (
        next((leaf[key] for key in ("value", "number", "text") if key in leaf), None) for leaf in _given(pair, path)
    )
    if a is not None and b is not None and path[1:].isidentifier():
        yield Cause("setting", path[1:], a, b, f"{path[1:]} is {a!r} in A and {b!r} in B", f"{path[1:]}={a!r}", DIRECT)
    else:
        name = path[1:] if path[1:].isidentifier() else "an argument"
        yield Cause("change of the data", name, a, b, f"the program passes other values as {name}", rank=DIRECT)


def _given(pair: Pair, path: str) -> list[Entry]:
    return [call["given"][path] for call in pair]


def _settings(pair: Pair) -> Iterator[Cause]:
    ours, theirs = (call.get("settings", {}) for call in pair)
    kind = "config" if "weights" in pair[0] else pair[0]["what"]
    kind = "tokenizer" if kind.startswith(("tokenizer", "processor")) else kind
    for name in (name for name in ours if name in theirs and ours[name] != theirs[name]):
        a, b = ours[name], theirs[name]
        if not (a or b) or (kind == "config" and reach.of_setting(kind, name) is None):
            continue
        if name == "chat_template":
            yield Cause("setting", name, a, b, "the chat templates differ")
            continue
        line = (
            _AS_A_SWITCH[name, bool(a)] if name == "training" else _RESTORING.get(kind, "").format(name.lstrip("_"), a)
        )
        is_passed = any(f".{name}" in call.get("given", ()) for call in pair)
        rank = SEEN if is_passed else DIRECT if kind == "model.generate" or name == "training" else POSSIBLE
        yield Cause("setting", name, a, b, f"{name} is {a!r} in A and {b!r} in B", line * ("." not in name), rank)
