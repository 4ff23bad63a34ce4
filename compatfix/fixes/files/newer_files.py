"""The reader: transformers 4 reads what a newer release saved as the same thing. `formats` knows the spellings."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from compatfix.core import gate, messages
from compatfix.core.calls import Call
from compatfix.core.fix import Fix, Hook, source
from compatfix.core.patching import Patcher
from compatfix.core.versions import Span, loaded_in
from compatfix.errors import NewerFormatError
from compatfix.files import loading, saving

_ID, _ROPE = "newer-files", "rope_parameters"
_TAKEN = "_rope_parameters_taken"  # on a config: the value that its older attributes were last set from
_TIED = "tie_word_embeddings_unscaled"  # on a T5's config: transformers 5 saved it as tied, without the scaling


def _translate_config(cls: type, config: dict[str, Any]) -> None:
    """No newer spelling is saved again, so that no later change leaves it stale."""
    from compatfix.files.formats import configs, ignored
    from compatfix.files.formats.folder import SAME, Folder

    known = sys.modules["transformers"].CONFIG_MAPPING._mapping
    is_known = config.get("model_type") in known or cls.__module__.startswith("transformers.models.")
    is_upstreams = is_known and "auto_map" not in config
    configs.translate(folder := Folder.of(configs.FILE, config), is_upstreams)
    for change in folder.changes:
        if change.obstacle and is_upstreams:
            raise NewerFormatError(
                f"{configs.FILE} sets {change.key} to {change.value}, and {change.obstacle}. "
                f"Install transformers>={change.since}."
            )
        if change.effect != SAME and loaded_in("transformers", Span(fixed=change.since)):
            messages.acted(_ID)
    for _, node in configs.nodes(config) if is_upstreams else ():
        if _ROPE in node:
            node[_TAKEN] = copy.deepcopy(node[_ROPE])
        if "dtype" in node:
            node.pop("dtype" if loaded_in("transformers", Span(fixed="4.56.0")) else "torch_dtype", None)
    for _, node in configs.nodes(config) if is_upstreams else ():  # the model was trained without them
        for key, (default, since) in ignored.entry(node.get("model_type")).get("ignored", {}).items():
            if Span(since).covers(config.get("transformers_version")) and node.get(key, default) != default:
                node[key] = default
                messages.acted(_ID, f"transformers {since} ignored {key} where this model was saved", "so it is here")
    if configs.needs_tied_head(config) and str(config.get("transformers_version")).startswith("5."):
        config.update({"tie_word_embeddings": False, _TIED: True})
    if is_upstreams:
        config.pop("scale_decoder_outputs", None)


def _read_config(call: Call) -> None:
    config = call.result
    is_newer = isinstance(config, dict) and (
        "dtype" in config or _ROPE in config or not str(config.get("transformers_version")).startswith("4.")
    )
    if is_newer:
        from compatfix.files.formats import configs

        call.result = configs.copied(config)
        _translate_config(call.instance, call.result)


def _settle_head(load: loading.Load) -> None:
    """transformers 5 ties a head unless the files hold one that differs. 4 has gone by the config."""
    from compatfix.files.loading import heads

    is_from_5 = str(getattr(load.result.config, "transformers_version", "")).startswith("5.")
    if load.weights and vars(load.result.config).pop(_TIED, False):
        load.weights = heads.tie_if_missing(load.weights)
        messages.acted(_ID)
    elif load.weights and is_from_5 and heads.untie_if_saved(load.weights):
        messages.acted(_ID)


def _take_rope_parameters(config: Any) -> None:
    """For a config that was given `rope_parameters` in code. Its own class may have set the older attributes later."""
    from compatfix.files.formats import configs
    from compatfix.files.formats.folder import Folder

    for part in [one for one in vars(config).values() if isinstance(one, sys.modules["transformers"].PretrainedConfig)]:
        _take_rope_parameters(part)
    given = vars(config).get(_ROPE)
    if (
        isinstance(given, dict)
        and given != vars(config).get(_TAKEN)
        and type(config).__module__.startswith("transformers.")
    ):
        node = {**vars(config), "model_type": config.model_type}
        configs.translate_rope(folder := Folder(lambda name: None, is_fresh=True), "", node)
        for change in folder.changes:
            if change.obstacle:
                raise NewerFormatError(f"{change.key} is {change.value}, and {change.obstacle}.")
            setattr(config, change.key, change.value)
        if hasattr(config, "rotary_pct"):
            config.partial_rotary_factor = config.rotary_pct
        setattr(config, _TAKEN, copy.deepcopy(given))
        messages.acted(_ID)


def _from_dict(stock: Callable[..., Any], cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """A keyword of `from_pretrained` is assigned only if the config has such an attribute."""
    given = kwargs.pop(_ROPE) if _ROPE in kwargs and cls.__module__.startswith("transformers.") else None
    result = stock(cls, *args, **kwargs)
    if given is not None:
        (config := result[0] if isinstance(result, tuple) else result).rope_parameters = given
        setattr(config, _TAKEN, None)
        _take_rope_parameters(config)
    return result


def _to_dict(stock: Callable[..., dict[str, Any]], config: Any, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """`rope_parameters` stays readable as an attribute, but the older attributes are what counts, and what is saved."""
    settings = stock(config, *args, **kwargs)
    if _TAKEN in settings and settings.pop(_TAKEN) == settings.get(_ROPE):
        settings.pop(_ROPE, None)
    return settings


def _init_model(call: Call) -> None:
    if hasattr(call["config"], "model_type"):
        _take_rope_parameters(call["config"])


def _use_copies(load: loading.Load) -> None:
    from compatfix.files.loading.translated import Translated

    load.notes[_ID] = (load.outer and load.outer.notes.get(_ID)) or Translated(load.cleanup)


def _cached_file(stock: Any, /, path_or_repo_id: str, filename: str, **options: Any) -> Any:
    if (load := loading.current()) and _ID in load.notes:
        from compatfix.files.loading.translated import NAMES

        # Its own requests are not this call's result.
        if filename in NAMES and (
            translated := load.notes[_ID].path(stock.__wrapped__, path_or_repo_id, filename, options)
        ):
            if load.notes[_ID].has_acted:
                messages.acted(_ID)
            return str(translated)
        options = load.notes[_ID].with_commit(path_or_repo_id, options)
    return stock(path_or_repo_id, filename, **options)


def _patch_hub(patcher: Patcher, utilities: ModuleType) -> None:
    patcher.wrap(utilities.hub, "cached_file", _cached_file, imported_in=("transformers",))


_CONFIG = "transformers.configuration_utils:PretrainedConfig"


_READS_SMALL_FILES = (
    loading.TOKENIZER,
    loading.AUTO_TOKENIZER,
    loading.PROCESSOR,
    *loading.AUTO_PROCESSORS,
    *loading.PREPROCESSORS,
)

FIX = Fix(
    id=_ID,
    severity="lost-work",
    summary="A model, tokenizer or processor that a newer release saved loads as something else, or not at all.",
    symptom="No message is printed and the outputs differ, as rope_theta or the chat template is lost. Or loading "
    'fails with "requires the protobuf library" or "Tokenizer class TokenizersBackend does not exist".',
    errors=["requires the protobuf library", "Tokenizer class TokenizersBackend does not exist"],
    remedy="The newer keys are translated as they are read, and so is rope_parameters in code. A setting that this "
    "release cannot honour raises an error that names the release that can. No file is changed.",
    upstream=source("transformers", "5.0.0", "modeling_rope_utils.py"),
    affects=({"transformers": Span("4.38.0", "5.0.0")},),
    bites_if=[["saved-by-later"]],
    hooks=(
        gate.after(f"{_CONFIG}._dict_from_json_file", _read_config),
        gate.around(f"{_CONFIG}.from_dict", _from_dict),
        gate.around(f"{_CONFIG}.to_dict", _to_dict),
        gate.before("transformers.modeling_utils:PreTrainedModel.__init__", _init_model, takes=("config",)),
        Hook("transformers.utils", _patch_hub),
        *loading.BEFORE.add(_use_copies, *_READS_SMALL_FILES),
        *loading.AFTER.add(_settle_head, loading.MODEL),
        *saving.BEFORE.add(lambda save: _take_rope_parameters(save.saved), saving.CONFIG),
    ),
    changes_numbers=True,
    only_if="you load what a newer release has saved",
)
