"""What the names in a file stand for: an import, a class of the user's, or an object of an upstream class."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from typing import NamedTuple

UPSTREAM = ("transformers", "accelerate", "peft", "trl")
TOKENIZER = "PreTrainedTokenizerBase"

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_RETURN_SELF = ("to", "cuda", "cpu", "eval", "train", "half", "float", "bfloat16", "requires_grad_")
_PARSERS = ("HfArgumentParser", "TrlParser")


class Class(NamedTuple):
    """A class, by the upstream one that it is or derives from. What the user's classes define themselves is `own`."""

    upstream: str
    own: frozenset[str] = frozenset()
    own_parameters: frozenset[str] = frozenset()
    inherited: frozenset[str] = frozenset()  # the part of `own` that `super()` finds


def dotted(node: ast.AST | None) -> str:
    """`a.b.c`, or "" for any other expression."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([node.id, *reversed(parts)]) if isinstance(node, ast.Name) else ""


def parameters(function: ast.FunctionDef | ast.AsyncFunctionDef) -> list[str]:
    """Their names, with "*" and "**" for those that take the rest."""
    given = function.args
    named = [one.arg for one in (*given.posonlyargs, *given.args, *given.kwonlyargs)]
    return [*named, *["*"] * bool(given.vararg), *["**"] * bool(given.kwarg)]


def _assignments(nodes: Iterable[ast.AST]) -> Iterator[tuple[ast.expr, ast.expr | None]]:
    for node in nodes:
        if isinstance(node, ast.Assign):
            for target in node.targets:
                names, values = (part.elts if isinstance(part, ast.Tuple) else () for part in (target, node.value))
                is_paired = names and len(names) == len(values) and ast.Starred not in map(type, (*names, *values))
                yield from zip(names, values) if is_paired else [(target, node.value)]
        elif isinstance(node, (ast.AnnAssign, ast.NamedExpr)):
            yield node.target, node.value


class Names:
    """One file's names, whatever scope they are bound in. `project` has every file, by the name of its module."""

    def __init__(self, trees: list[ast.Module], project: dict[str, list[Names]]) -> None:
        self.project = project
        nodes = [node for tree in trees for node in ast.walk(tree)]
        self.classes = {node.name: node for node in nodes if isinstance(node, ast.ClassDef)}
        self.imports: dict[str, list[str]] = {}
        self.stars: list[str] = []
        self.values: dict[str, list[ast.expr]] = {}
        self.annotations: dict[str, list[ast.expr]] = {}
        self.functions = {node.name for node in nodes if isinstance(node, _FUNCTIONS)}
        self.bound = {*self.classes, *self.functions}
        self._instances: dict[str, Class | None] = {}
        self._exported: dict[str, Class | None] = {}
        for node in nodes:
            self._note(node)
        for target, value in _assignments(nodes):
            self._assigned(target, value)

    def _note(self, node: ast.AST) -> None:
        if isinstance(node, ast.Import):
            for alias in node.names:
                first = alias.name.partition(".")[0]
                self.imports.setdefault(alias.asname or first, []).append(alias.name if alias.asname else first)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            self.stars += [module for alias in node.names if alias.name == "*"]
            for alias in node.names:
                self.imports.setdefault(alias.asname or alias.name, []).append(f"{module}.{alias.name}")
        elif isinstance(node, ast.arg):
            self.bound.add(node.arg)
            self.annotations.setdefault(node.arg, []).extend(filter(None, [node.annotation]))
        elif isinstance(node, ast.AnnAssign):
            self.annotations.setdefault(dotted(node.target), []).append(node.annotation)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            self.bound.add(node.id)

    def _assigned(self, target: ast.expr, value: ast.expr | None) -> None:
        """An argument parser gives one object of each class that it was made with."""
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute):
            parsers = [value.func.value, *self.values.get(dotted(value.func.value), ())]
            for parser in (one for one in parsers if isinstance(one, ast.Call) and dotted(one.func).endswith(_PARSERS)):
                for one, kind in zip(target.elts, getattr(next(iter(parser.args), None), "elts", ())):
                    self.annotations.setdefault(dotted(one), []).append(kind)
        elif value and (name := dotted(target)):
            self.values.setdefault(name, []).append(value)

    @property
    def packages(self) -> set[str]:
        """The upstream packages that the file imports."""
        paths = (*self.stars, *(path for paths in self.imports.values() for path in paths))
        return {path.partition(".")[0] for path in paths}.intersection(UPSTREAM)

    def paths(self, node: ast.AST | None) -> list[str]:
        """What an expression may name through the file's imports."""
        first, dot, rest = dotted(node).partition(".")
        starred = [] if first in self.bound or not first else [f"{module}.{first}" for module in self.stars]
        return [f"{path}{dot}{rest}" for path in self.imports.get(first) or starred]

    def upstream_path(self, node: ast.AST | None) -> str:
        """The same, if that is in an upstream package."""
        return next((path for path in self.paths(node) if path.partition(".")[0] in UPSTREAM), "")

    def class_of(self, node: ast.AST | None, seen: tuple[ast.AST, ...] = ()) -> Class | None:
        """The class that an expression names."""
        name = dotted(node)
        if node is None or not name or node in seen or len(seen) > 20:
            return None
        if name in self.classes and (derived := self.derived(self.classes[name], (*seen, node))):
            return derived
        if path := self.upstream_path(node):
            return Class(path.rpartition(".")[2])
        for module, _, inner in (path.rpartition(".") for path in self.paths(node)):
            for other in self.project.get(module.rpartition(".")[2], ()):
                if found := other.exported(inner, (*seen, node)):
                    return found
        aliases = (self.class_of(value, (*seen, node)) for value in self.values.get(name, ())[:2] if len(seen) < 3)
        return next(filter(None, aliases), None)

    def exported(self, name: str, seen: tuple[ast.AST, ...]) -> Class | None:
        """The class that another file imports from this one. Kept, since modules of one name can import each other."""
        if name not in self._exported:
            self._exported[name] = None
            self._exported[name] = self.class_of(ast.Name(name, ast.Load()), seen)
        return self._exported[name]

    def derived(self, node: ast.ClassDef, seen: tuple[ast.AST, ...] = ()) -> Class | None:
        """A class of the user's, if it has an upstream base."""
        bases = (self.class_of(base, (*seen, node)) for base in node.bases if node not in seen)
        base = next(filter(None, bases), None)
        if base is None:
            return None
        methods = {one.name: one for one in node.body if isinstance(one, _FUNCTIONS)}
        fields = {dotted(target) for target, _ in _assignments(node.body)}
        stored = {dotted(target).removeprefix("self.") for target, _ in _assignments(ast.walk(node))}
        taken = parameters(methods["__init__"]) if "__init__" in methods else []
        own = {name for name in stored if f"self.{name}" in self.values} | fields | methods.keys()
        return Class(base.upstream, base.own | own, base.own_parameters | fields | frozenset(taken), base.own)

    def instance_of(self, node: ast.AST | None) -> Class | None:
        """The class of a variable's object, if all that the file assigns to it agrees."""
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _RETURN_SELF:
            return self.instance_of(node.func.value)
        if isinstance(node, ast.Call):
            loads = isinstance(node.func, ast.Attribute) and node.func.attr == "from_pretrained"
            return _common(self.class_of(node.func.value if loads else node.func))  # type: ignore[attr-defined]
        name = dotted(node)
        if name and name not in self._instances:
            self._instances[name] = None
            found = [_common(self.class_of(one)) for one in self.annotations.get(name, ())]
            values = [value for value in self.values.get(name, ()) if isinstance(value, ast.Call)]
            found += [self.instance_of(value) for value in values if not _is_same_object(value, name)]
            is_tokenizer = name.lower().endswith("tokenizer") and not found and "transformers" in self.packages
            agreed = found and all(one and found[0] and one.upstream == found[0].upstream for one in found)
            self._instances[name] = found[0] if agreed else Class(TOKENIZER) if is_tokenizer else None
        return self._instances.get(name)

    def keywords(self, call: ast.Call) -> Iterator[tuple[str, ast.expr, int]]:
        """Each keyword with its value and line, also those of a dict that is written out and unpacked."""
        for keyword in call.keywords:
            if keyword.arg:
                yield keyword.arg, keyword.value, keyword.lineno
                continue
            for value in (keyword.value, *self.values.get(dotted(keyword.value), ())):
                if isinstance(value, ast.Dict):
                    keys = ((key, one) for key, one in zip(value.keys, value.values) if isinstance(key, ast.Constant))
                    yield from ((key.value, one, key.lineno) for key, one in keys if isinstance(key.value, str))
                elif isinstance(value, ast.Call) and dotted(value.func) == "dict":
                    yield from ((one.arg, one.value, one.lineno) for one in value.keywords if one.arg)


def _is_same_object(call: ast.Call, name: str) -> bool:
    """As in `model = model.to(device)`."""
    return isinstance(call.func, ast.Attribute) and call.func.attr in _RETURN_SELF and dotted(call.func.value) == name


def _common(found: Class | None) -> Class | None:
    """The tables know the members of all tokenizers by their common base."""
    return found._replace(upstream=TOKENIZER) if found and "Tokenizer" in found.upstream else found
