"""What a class shows of the release that it was written for: the members that it defines, and their parameters."""

from __future__ import annotations

import enum
import sys
import weakref
from typing import Any

from compatfix.core import functions
from compatfix.core.versions import Span

PREPARE = "prepare_inputs_for_generation"
_LIBRARIES = ("transformers", "peft", "trl", "sentence_transformers", "huggingface_hub", "torch", "compatfix.legacy")
_PYTHON = ("builtins", "abc", "typing")
_ONLY_5 = {"cache", "next_sequence_length", "is_first_iteration"}
given_generation = weakref.WeakSet[type]()  # the classes that got GenerationMixin from compatfix


class Caching(enum.Enum):
    """What a model expects as `past_key_values` in the first step of `generate`."""

    TUPLES = "None; it returns a cache in a form of its own, as before 4.42"
    EITHER = "None in prepare_inputs_for_generation, and a Cache in forward"
    OBJECTS = "a Cache, as from 4.54"


def _is_outside(module: str) -> bool:
    return not any(module == one or module.startswith(f"{one}.") for one in _LIBRARIES + _PYTHON)


def is_foreign(cls: type) -> bool:
    """Whether a class comes from outside the libraries. Remote code lives in `transformers_modules`."""
    return _is_outside(cls.__module__)


def owner(cls: type, name: str) -> type | None:
    """The first class from outside the libraries, among a class and its parents, that defines a member."""
    return next(
        (parent for parent in cls.__mro__ if name in vars(parent) and is_foreign(parent) and _is_own(parent, name)),
        None,
    )


def _is_own(cls: type, name: str) -> bool:
    inner = functions.innermost(vars(cls)[name])  # compatfix may have put a wrapper of an inherited method there
    return inner is None or _is_outside(inner.__globals__.get("__name__", ""))


def parameters(cls: type, method: str) -> set[str]:
    """The parameters of a method, if a class from outside the libraries defines it."""
    home = owner(cls, method)
    return set(functions.signature(vars(home)[method]).parameters) if home and callable(vars(home)[method]) else set()


def extends_architecture(cls: type) -> bool:
    """Whether a model class inherits the `forward` of one of upstream's models, such as LlamaForCausalLM."""
    return any(
        parent.__module__.startswith("transformers.models.") and "forward" in vars(parent) for parent in cls.__mro__
    )


def generates_as_before(cls: type) -> bool:
    """Whether the class counts on inheriting `generate`, or its own methods call the cache `past_key_values`."""
    if not is_foreign(cls) or not _asks_for_generation(cls):
        return bool(owner(cls, PREPARE))
    named = parameters(cls, "forward") | parameters(cls, PREPARE)
    return "past_key_values" in named and "cache" not in named


def prepares_as_before(cls: type) -> bool:
    """Whether the class has a `prepare_inputs_for_generation` that makes its own positions and cuts its own inputs."""
    return bool(owner(cls, PREPARE)) and not parameters(cls, PREPARE) & _ONLY_5


def _asks_for_generation(cls: type) -> bool:
    """PreTrainedModel brought GenerationMixin along until 4.52. Auto classes add it to a copy of a remote class."""
    return any(
        "GenerationMixin" in (base.__name__ for base in parent.__bases__)
        and parent.__name__ not in (parent.__bases__[0].__name__, "PreTrainedModel")
        and parent not in given_generation
        for parent in cls.__mro__[:-1]
    )


def caching(cls: Any) -> Caching:
    """From 4.42 to 4.53 a model got a Cache only if it declared `_supports_cache_class`."""
    if owner(cls, "_supports_cache_class"):
        return Caching.EITHER if cls._supports_cache_class else Caching.TUPLES
    has_positions = "cache_position" in parameters(cls, "forward") | parameters(cls, PREPARE)
    if extends_architecture(cls):
        return Caching.EITHER if prepares_as_before(cls) and not has_positions else Caching.OBJECTS
    if not _asks_for_generation(cls):
        return Caching.TUPLES
    is_earlier = owner(cls, "_reorder_cache") or _is_annotated_as_tuples(cls)
    return Caching.TUPLES if is_earlier and not has_positions else Caching.OBJECTS


def _is_annotated_as_tuples(cls: Any) -> bool:
    parameter = functions.signature(cls.forward).parameters.get("past_key_values")
    annotation = str(parameter.annotation).lower() if parameter else ""
    return "cache" not in annotation and ("tuple" in annotation or "list" in annotation)


def has_tied_list(thing: Any) -> bool:
    """Whether a model or its class lists tied keys as transformers 4 did. transformers 5 cannot save such a model."""
    keys = getattr(thing, "_tied_weights_keys", None)
    return isinstance(keys, (list, tuple)) and bool(keys)


def is_saved_by_4(config: Any) -> bool:
    """Whether the config comes from a file that transformers 4 or earlier wrote."""
    return bool(Span(fixed="5.0.0").covers(getattr(config, "transformers_version", None)))


def has_saved(cls: type, config: Any) -> bool:
    """Whether the config comes from a checkpoint of this class, or of one that is defined beside it."""
    beside = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    names = getattr(config, "architectures", None) or ()
    return any(
        name == cls.__name__ or isinstance(beside.get(name), type) and is_foreign(beside[name]) for name in names
    )


def is_proved_old(cls: type, config: Any) -> bool:
    """Only this may change a result that upstream would have returned. A class's looks are no proof."""
    return has_tied_list(cls) or is_saved_by_4(config) and has_saved(cls, config)
