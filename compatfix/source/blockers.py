"""The imports, keywords, attributes and overrides in some code that a stack no longer takes."""

from __future__ import annotations

import ast
import math
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from compatfix.core import catalogue, settings
from compatfix.core.releases import NEWEST_TESTED
from compatfix.core.versions import Span, Stack, parse
from compatfix.legacy import lookup, renames
from compatfix.legacy.lookup import Vanished
from compatfix.legacy.names import history
from compatfix.source import installed
from compatfix.source.code import Code, Piece
from compatfix.source.names import TOKENIZER, UPSTREAM, Class, Names, dotted, parameters

_CAUGHT = re.compile(r"'((Import|ModuleNotFound|Attribute|Type|Value|Runtime)Error|(Base)?Exception)'")
_EXITS = ("exit", "quit", "sys.exit", "os._exit")
_OPTIONS = re.compile(r"(?i)(args|config|cfg|opts?|options|flags|hparams)$")
_ASKS_THE_RELEASE = re.compile(
    r"(?i)(?<!con)(?<!in)version|signature|find_spec|__dataclass_fields__|TYPE_CHECKING|transformers_([lg][te]_|v?\d)"
)
# How many arguments Trainer passes by position, `self` among them. An override may call those what it likes.
_BY_POSITION = {"training_step": 4, "log": 3, "get_batch_samples": 4, "_get_train_sampler": 2, "create_optimizer": 2}
_GENERATION = {"num_beams", "max_length", "min_length", "length_penalty", "early_stopping", "no_repeat_ngram_size"}
_LAYER = re.compile(r"transformers\.models\..*\.(\w+(Attention|Layer|Block|Encoder|Decoder)|apply_rotary_pos_emb)")
_CACHE = re.compile(r"(?i)(past|cache|key_values?)\w*$")
_Found = Iterator[tuple["Vanished | None", int]]


class Blocker(NamedTuple):
    """One use of something that has vanished. In a notebook, `line` counts within `cell`."""

    row: Vanished
    file: str
    cell: int | None
    line: int
    mended: bool
    guarded: bool  # the code catches the error, or asks for the release first
    node: ast.AST

    @property
    def name(self) -> str:
        """The word as it stands in the code; for a module, its path."""
        name = self.row.name
        if name.endswith("=)"):
            return name[name.index("(") + 1 : -2]
        return name if history(name) else name.rpartition(".")[2]  # only a module's row has no colon


class Findings(NamedTuple):
    """Of the imported packages, `assumed` has those whose version the stack does not tell, and `absent` those whose
    source is not here. `layers` are the inner parts of upstream's models that the code imports.
    """

    code: Code
    blockers: list[Blocker]
    guarded: list[Blocker]
    imported: set[str]
    assumed: list[str]
    absent: list[str]
    layers: list[str]
    names: dict[str, Names]  # by file
    stack: dict[str, str]  # the releases that were assumed

    @property
    def stops(self) -> bool:
        """Whether the code needs a change even with `apply()`."""
        return not all(blocker.mended for blocker in self.blockers)


def find(code: Code, stack: Stack) -> Findings:
    """In the order of the files and their lines. A package that is absent counts as its newest release."""
    project: dict[str, list[Names]] = {}
    by_file = {path: Names([piece.tree for piece in pieces], project) for path, pieces in code.by_file.items()}
    for path, names in by_file.items():
        module = os.path.splitext(os.path.basename(path))[0]
        project.setdefault(os.path.basename(os.path.dirname(path)) if module == "__init__" else module, []).append(
            names
        )
    imported = {package for names in by_file.values() for package in names.packages}
    assumed = [name for name in UPSTREAM if not (isinstance(version := stack.get(name), str) and parse(version))]
    absent = (name for name in assumed if not stack.get(name) or isinstance(stack[name], str))
    stack = {**stack, **{name: NEWEST_TESTED[name] for name in absent}}
    defined = frozenset(name for names in by_file.values() for name in names.functions)
    excluded = settings.choose().excluded.keys()
    found = []
    for path, names in by_file.items():
        for piece in code.by_file[path]:
            uses = dict.fromkeys(_Reader(names, piece, stack, defined).uses())
            for row, line, guarded, node in sorted(uses, key=lambda use: use[1]):
                mended = row.restored and not excluded & catalogue.with_requirements([row.fix_id])
                found.append(Blocker(row, path, piece.cell, line, mended, guarded, node))
    blockers, passed = ([one for one in found if one.guarded == wanted] for wanted in (False, True))
    paths = {path for names in by_file.values() for paths in names.imports.values() for path in paths}
    layers = sorted({path.rpartition(".")[2] for path in paths if _LAYER.fullmatch(path)})
    elsewhere = sorted(name for name in imported if not installed.can_tell(name, stack))
    return Findings(
        code,
        blockers,
        passed,
        imported,
        [name for name in assumed if name in imported],
        elsewhere,
        layers,
        by_file,
        {name: str(lookup.version_of(stack, name)) for name in UPSTREAM},
    )


def guarded_parts(node: ast.AST, names: Names) -> list[ast.AST]:
    """Its children that run only where the release suits them."""
    if isinstance(node, ast.Try):
        # A handler that ends the program, as one around a whole script does, offers no other way.
        caught = [
            handler for handler in node.handlers if handler.type is None or _CAUGHT.search(ast.dump(handler.type))
        ]
        imports = [one for one in node.body if isinstance(one, (ast.Import, ast.ImportFrom))]
        specific = any(re.search("TypeError|AttributeError", ast.dump(one.type)) for one in caught if one.type)
        if any(not _ends_the_program(one.body[-1]) for one in caught) and (imports or specific):
            return [*(node.body if specific else imports), *node.handlers]
    elif isinstance(node, (ast.If, ast.IfExp)) and any(_asks_the_release(one, names) for one in ast.walk(node.test)):
        return list(ast.iter_child_nodes(node))
    return []


def _ends_the_program(statement: ast.stmt) -> bool:
    call = statement.value if isinstance(statement, ast.Expr) else None
    return isinstance(statement, ast.Raise) or (isinstance(call, ast.Call) and dotted(call.func) in _EXITS)


def _asks_the_release(node: ast.AST, names: Names) -> bool:
    """An option of the script's own, such as `args.model_version`, does not."""
    if isinstance(node, ast.Call) and dotted(node.func) == "hasattr" and node.args:
        asked = node.args[0]
        upstream = names.upstream_path(asked) or names.instance_of(asked)
        return bool(upstream) or not _OPTIONS.search(dotted(asked))
    word = getattr(node, "id", None) or getattr(node, "attr", "")
    of_options = isinstance(node, ast.Attribute) and _OPTIONS.search(dotted(node.value)) and not word.startswith("__")
    return bool(_ASKS_THE_RELEASE.search(word)) and not of_options


class _Reader:
    """Walks one piece of code."""

    def __init__(self, names: Names, piece: Piece, stack: Stack, defined: frozenset[str]) -> None:
        self.names, self.piece, self.stack = names, piece, stack
        self.defined = defined  # the functions and methods of all files, one of which may be a mixin's

    def uses(self) -> Iterator[tuple[Vanished, int, bool, ast.AST]]:
        """Each with its line, whether it is guarded, and its node."""
        waiting: list[tuple[ast.AST, Class | None, bool]] = [(self.piece.tree, None, False)]
        while waiting:
            node, within, guarded = waiting.pop()
            if isinstance(node, ast.ClassDef):
                within = self.names.derived(node)
            yield from ((row, line, guarded, node) for row, line in self._of(node, within) if row)
            parts = guarded_parts(node, self.names)
            waiting += [(child, within, guarded or child in parts) for child in ast.iter_child_nodes(node)][::-1]

    def _of(self, node: ast.AST, within: Class | None) -> _Found:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            yield from self._imports(node)
        elif isinstance(node, ast.Call):
            yield from self._call(node, within)
        elif isinstance(node, ast.ClassDef) and within:
            yield from self._overrides(node, within)
        elif isinstance(node, (ast.Attribute, ast.Name)) and isinstance(node.ctx, ast.Load):
            yield self._use(node, within), node.end_lineno or node.lineno
        elif isinstance(node, ast.Attribute) and node.attr in _GENERATION and dotted(node.value).endswith(".config"):
            model = self.names.instance_of(getattr(node.value, "value", None))
            if model and re.search("Model|For[A-Z]", model.upstream):
                instead = f"generation_config.{node.attr}"
                yield self._of_record("old-generation-settings", f"config.{node.attr}", instead), node.lineno

    def _imports(self, node: ast.Import | ast.ImportFrom) -> _Found:
        prefix = f"{'.' * node.level}{node.module}." if isinstance(node, ast.ImportFrom) else ""
        numbers = range(node.lineno, (node.end_lineno or node.lineno) + 1)
        for alias in node.names:
            if (path := f"{prefix}{alias.name}".removesuffix(".*")).partition(".")[0] in UPSTREAM:
                row = lookup.imported(path, self.stack) or self._not_installed(path)
                row = row and row._replace(alias=alias.name)
                word = re.compile(rf"[^#]*\b{re.escape(alias.name)}\b")  # Python 3.9 gives an alias no line
                yield (
                    row,
                    next(
                        (number for number in numbers if row and word.match(self.piece.lines[number - 1])), node.lineno
                    ),
                )

    def _not_installed(self, path: str) -> Vanished | None:
        """The tables hold only what much code uses, so there is no `since` for the rest."""
        package = path.partition(".")[0]
        row = Vanished(path, package, "", False, "install a release that has it, or copy it", f"old-{package}-names")
        return row if installed.lacks(path, self.stack) else None

    def _use(self, node: ast.Attribute | ast.Name, within: Class | None) -> Vanished | None:
        """What an import names itself is reported there, and not again at each use."""
        is_name = isinstance(node, ast.Name)
        if (path := self.names.upstream_path(node)) and not (is_name and dotted(node) in self.names.imports):
            inherited = not is_name and lookup.imported(path.rpartition(".")[0], self.stack)
            return None if inherited else lookup.imported(path, self.stack)
        if isinstance(node, ast.Attribute) and (owner := self._object(node.value, within)):
            row = None if node.attr in owner.own else lookup.attribute(owner.upstream, node.attr, self.stack)
            is_called_up = isinstance(node.value, ast.Call) and dotted(node.value.func) == "super"
            return None if row and not row.restored and node.attr in self.defined and not is_called_up else row
        return None

    def _object(self, node: ast.expr, within: Class | None) -> Class | None:
        if dotted(node) == "self":
            return within
        if isinstance(node, ast.Call) and dotted(node.func) == "super":
            return within and Class(within.upstream, within.inherited)
        if isinstance(node, ast.Attribute) and node.attr == "accelerator":
            trainer = within if dotted(node.value) == "self" else self.names.instance_of(node.value)
            if trainer and trainer.upstream.endswith("Trainer"):
                return Class("Accelerator")
        is_cache = _CACHE.search(dotted(node)) and "transformers" in self.names.packages
        return self.names.instance_of(node) or (Class("DynamicCache") if is_cache else None)

    def _call(self, call: ast.Call, within: Class | None) -> _Found:
        callee, own = self._callee(call.func, within)
        for name, value, line in self.names.keywords(call) if callee else ():
            if name not in own:
                literal = value.value if isinstance(value, ast.Constant) else lookup.NOT_LITERAL
                yield lookup.keyword(callee, name, self.stack, literal), line
            if name == "args" and callee == "DPOTrainer":
                given = self.names.instance_of(value)
                if given and given.upstream == "TrainingArguments":
                    yield self._of_record("old-trl-arguments", "DPOTrainer(args=)", "DPOConfig"), line

    def _callee(self, function: ast.expr, within: Class | None) -> tuple[str, frozenset[str]]:
        """The name that the tables know it by, and the keywords that are not upstream's to refuse."""
        if not isinstance(function, ast.Attribute) or function.attr[:1].isupper():
            made = self.names.class_of(function)
            return (made.upstream, made.own_parameters) if made else ("", frozenset())
        holder, method = function.value, function.attr
        if isinstance(holder, ast.Call) and dotted(holder.func) == "super":
            return (within.upstream if method == "__init__" else method) if within else "", frozenset()
        owner = self.names.class_of(holder) if method == "from_pretrained" else self._object(holder, within)
        if owner is None or method in owner.own or method not in ("from_pretrained", "train", "push_to_hub"):
            return "", frozenset()
        if method == "from_pretrained" and not re.search("Model|For[A-Z]", owner.upstream):
            return method, frozenset(row.old for row in renames.LOAD_MODEL if row not in renames.LOAD)
        return method, frozenset()

    def _overrides(self, node: ast.ClassDef, made: Class) -> _Found:
        for member in node.body:
            if isinstance(member, ast.FunctionDef) and made.upstream.endswith("Trainer"):
                has_room = len(member.args.posonlyargs + member.args.args) >= _BY_POSITION.get(member.name, math.inf)
                takes = [*parameters(member), *["*"] * has_room]
                yield lookup.override(made.upstream, member.name, takes, self.stack), member.lineno
            elif isinstance(member, ast.FunctionDef) and made.upstream.endswith("Callback"):
                lookups = (one.slice for one in ast.walk(member) if isinstance(one, ast.Subscript))
                asked = {*parameters(member), *(one.value for one in lookups if isinstance(one, ast.Constant))}
                if member.name.startswith("on_") and "tokenizer" in asked and "processing_class" not in asked:
                    name = f"{member.name}(tokenizer=)"
                    yield self._of_record("old-callback-arguments", name, "processing_class"), member.lineno
            elif isinstance(member, ast.FunctionDef):
                yield self._old_method(member.name, parameters(member), made), member.lineno
            elif isinstance(member, ast.Assign) and isinstance(member.value, ast.List) and member.value.elts:
                name, instead = "PreTrainedModel._tied_weights_keys", "a dict from each tied weight to its source"
                if dotted(member.targets[0]) == "_tied_weights_keys":
                    yield self._of_record("old-model-classes", name, instead), member.lineno

    def _old_method(self, name: str, takes: list[str], made: Class) -> Vanished | None:
        """A method of a model, a config or a tokenizer, with the parameters of transformers 4."""
        if name == "prepare_inputs_for_generation" and "past_key_values" in takes:
            return self._of_record(
                "old-model-generation", f"{name}(past_key_values=)", "call the parameter cache", "5.24.0"
            )
        if name == "__init__" and made.upstream.endswith("Config") and "rope_scaling" in takes:
            return self._of_record("old-config-attributes", "PretrainedConfig(rope_scaling=)", "rope_parameters")
        if name == "_pad" and "Tokenizer" in made.upstream and not {"padding_side", "**"} & {*takes}:
            return self._of_record(
                "old-tokenizer-classes", f"{TOKENIZER}._pad", "add the parameter padding_side=None", "4.45.0"
            )
        return None

    def _of_record(self, fix_id: str, name: str, instead: str, since: str = "") -> Vanished | None:
        """For a change that is a record of its own rather than a row of a table."""
        ((package, span),) = catalogue.load(fix_id).affects[0].items()
        row = Vanished(name, package, since or span.first or "0", True, instead, fix_id)
        return row if Span(row.since).covers(self.stack[package]) is not False else None
