"""Answers for the names of `names.py`. A lookup comes here only once it has failed, and nothing is imported before."""

from __future__ import annotations

import importlib
import logging
import sys
from collections.abc import Callable
from functools import partial, reduce
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from compatfix.core import guard, messages, versions
from compatfix.core.calls import RAISES
from compatfix.core.guard import fail_safe
from compatfix.core.patching import Patcher

if TYPE_CHECKING:
    from compatfix.legacy.names import Name

_UNKNOWN = object()


def _row(path: str) -> Name | None:
    from compatfix.legacy import names

    rows = names.history(path)
    return names.in_force(path, _version(rows[0].package)) if rows else None


def _version(package: str) -> str | None:
    return versions.loaded(package) or versions.from_metadata(package)


def _resolve(target: str) -> Any:
    module, _, name = target.partition(":")
    return reduce(getattr, name.split(".") if name else (), importlib.import_module(module))


def _refusal(row: Name) -> str:
    return (
        f"{row.old.replace(':', '.')} was removed, and compatfix cannot restore it. Use {row.instead}, or "
        f'install "{row.package}<{row.since}".'
    )


def _say(row: Name) -> None:
    how = "restores" if row.fate == "restored" else "redirects"
    messages.acted(f"old-{row.package}-names")
    name = row.old.replace(":", ".")
    messages.say_once(
        f"the code imports names that {row.package} has removed, and compatfix restores them. `compatfix doctor` on "
        "the code lists them."
    )
    messages.say_once(
        f"{name} is gone from {row.since}, and compatfix {how} it. New code uses {row.instead}.", logging.INFO
    )


def _answer(module: str, name: str) -> Any:
    """The value of a name that the module does not have, or _UNKNOWN.

    The caller raises its error again by itself: handed in here, it would keep every frame alive through a cycle.
    """
    row = None if name.startswith("__") else _row(f"{module}:{name}") or _row(f"{module}.{name}")
    if row is None:
        return _UNKNOWN
    from compatfix.core import introspection
    from compatfix.legacy import placeholders

    if row.fate == "gone":
        if row.package == "transformers" and introspection.is_unguarded_import():
            messages.helped("old-transformers-names", RAISES)
            return placeholders.of(f"{module}:{name}", _refusal(row))
        with guard.users_code():
            raise AttributeError(_refusal(row)) from None
    try:
        value = _resolve(row.target if ":" in row.old else row.old)
    except ImportError:  # `hasattr` must not raise
        return _UNKNOWN
    _say(row)
    return value


def _lazy_lookup(package: str, stock: Callable[..., Any], module: ModuleType, name: str) -> Any:
    try:
        return stock(module, name)
    except AttributeError:
        if module.__name__.partition(".")[0] != package or (value := _answer(module.__name__, name)) is _UNKNOWN:
            raise
        return value


def _no_such_name(module: str, name: str) -> Any:
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def _lookup(module: str, stock: Callable[[str], Any], name: str) -> Any:
    try:
        return stock(name)
    except AttributeError:
        if (value := _answer(module, name)) is _UNKNOWN:
            raise
        return value


def _module_getattr(patcher: Patcher, module: str, earlier: Callable[[str], Any] | None) -> Callable[[str], Any]:
    return patcher.switched(earlier or partial(_no_such_name, module), partial(_lookup, module), traced=True)


def _placeholder(module: str, refusal: str, name: str) -> type:
    from compatfix.legacy import placeholders

    return _no_such_name(module, name) if name.startswith("__") else placeholders.of(f"{module}:{name}", refusal)


class _Finder:
    """Last on `sys.meta_path`, so it is asked only for modules that do not exist. An undo leaves it idle."""

    def __init__(self) -> None:
        self.packages: dict[str, Patcher] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        parent, _, last = name.rpartition(".")
        if (package := parent.partition(".")[0]) not in self.packages:
            return None
        refusal = ""
        with fail_safe(f"old-{package}-names"):
            from compatfix.core import introspection

            # An unguarded import of what is gone gets a placeholder, as a module or as a name.
            row = _row(name) or _row(f"{parent}:{last}")
            is_gone = row is not None and row.fate == "gone"
            if row and ":" not in row.old and (not is_gone or introspection.is_unguarded_import()):
                return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
            if row and is_gone and ":" in row.old and package != "transformers":
                refusal = _refusal(row)
        if refusal:  # `from package import name` drops the text of an AttributeError, and then looks for a submodule
            raise ImportError(refusal, name=name)
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        patcher, module, row = self.packages[spec.name.partition(".")[0]], ModuleType(spec.name), _row(spec.name)
        successor = None
        if row and row.fate == "gone":
            successor = partial(_placeholder, spec.name, _refusal(row))
        elif row and row.target:
            successor = partial(getattr, _resolve(row.target))
            _say(row)
        vars(module)["__getattr__"] = _module_getattr(patcher, spec.name, successor)
        return module

    def exec_module(self, module: ModuleType) -> None:
        """Set what the import system is about to, so that the undo takes it away."""
        parent, _, last = module.__name__.rpartition(".")
        patcher = self.packages[parent.partition(".")[0]]
        del sys.modules[module.__name__]
        patcher.set(sys.modules, module.__name__, module)
        patcher.set(sys.modules[parent], last, module)


_FINDER = _Finder()


def answer_for(patcher: Patcher, module: ModuleType) -> None:
    """Give a module its vanished names. A package also gets its vanished modules."""
    name = module.__name__
    if "." not in name:
        patcher.set(_FINDER.packages, name, patcher)
        if _FINDER not in sys.meta_path:
            sys.meta_path.append(_FINDER)
    if "__getattr__" not in vars(type(module)):
        patcher.set(module, "__getattr__", _module_getattr(patcher, name, vars(module).get("__getattr__")))
    elif "." not in name:
        # One class serves all of a package's lazy modules, and transformers makes its top one anew when it likes.
        patcher.wrap(type(module), "__getattr__", partial(_lazy_lookup, name), traced=True)


def answer_for_architectures(patcher: Patcher, modeling: ModuleType) -> None:
    """Each module that defines one of upstream's models, for the families of names that all of them have lost."""

    def adapt(cls: type) -> None:
        module = sys.modules.get(cls.__module__)
        if module and cls.__module__.startswith("transformers.models.") and "__getattr__" not in vars(module):
            answer_for(patcher, module)

    patcher.on_subclass(modeling.PreTrainedModel, adapt)
    for cls in modeling.PreTrainedModel.__subclasses__():
        adapt(cls)


def add_members(patcher: Patcher, module: ModuleType) -> None:
    """Give a module's classes their vanished members."""
    from compatfix.legacy.names import NAMES

    for row in NAMES:
        if row.old.startswith(f"{module.__name__}:") and "." in (member := row.old.partition(":")[2]) and _row(row.old):
            owner, name = member.split(".")
            if row.target and not hasattr(getattr(module, owner), name):
                patcher.set(getattr(module, owner), name, _resolve(row.target))
