"""Writes what doctor must know of a release that is not installed: python -m tools.release_facts

It reads the source of every supported transformers release, and imports none. `compatfix.doctor.folders.releases` and
`compatfix.files.formats.architectures` describe the two files.
"""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from compatfix.core.releases import RELEASES
from compatfix.core.versions import Span
from compatfix.doctor.folders.releases import COUNTED, FILE, MEAN, MEAN_WITH_KWARGS, UNCLEAR
from compatfix.files.formats import architectures

from .surface import unpacked

_CLASS = re.compile(r"^(?=class )", re.MULTILINE)
_WITH_HEAD = re.compile(r"class (\w+(?:For[A-Z]\w+|Head\w*|EncoderDecoderModel)|EncoderDecoderModel)\(")


@cache
def _loss_of(source: str, by_name: bool) -> tuple[str, tuple[str, ...]]:
    """A class's kind of loss, or "" if it inherits `forward`; and its bases. 4.46 looks for `**loss_kwargs` by name."""
    node = ast.parse(source).body[0]
    assert isinstance(node, ast.ClassDef)
    bases = tuple(ast.unparse(base) for base in node.bases)
    forward = next((one for one in node.body if isinstance(one, ast.FunctionDef) and one.name == "forward"), None)
    if forward is None:
        return "", bases
    rest = forward.args.kwarg.arg if forward.args.kwarg else ""
    if not rest or (by_name and rest != "loss_kwargs") or "accepts_loss_kwargs = False" in source:
        return MEAN, bases
    for call in (one for one in ast.walk(forward) if isinstance(one, ast.Call)):
        given = {keyword.arg or ast.unparse(keyword.value) for keyword in call.keywords}
        if given & {rest, "num_items_in_batch"}:
            if ast.unparse(call.func).endswith("loss_function"):
                return COUNTED, bases
            if "labels" in given:  # a model inside it computes the loss
                return UNCLEAR, bases
    return MEAN_WITH_KWARGS, bases


def _classes(path: Path) -> dict[str, str]:
    parts = _CLASS.split(path.read_text(encoding="utf-8"))[1:]
    # A part ends with the decorators of the next class.
    return {re.split(r"\W", part[6:], maxsplit=1)[0]: re.split(r"\n(?=@\w)", part)[0] for part in parts}


def _losses(package: Path, version: str) -> Iterator[tuple[str, str]]:
    by_name = bool(Span(fixed="4.47.0").covers(version))
    generic = _classes(package / "modeling_layers.py") if (package / "modeling_layers.py").exists() else {}
    for path in package.glob("models/*/modeling_*.py"):
        if path.name.startswith(("modeling_tf_", "modeling_flax_")):
            continue
        own = _classes(path)
        for name in (name for name, source in own.items() if _WITH_HEAD.match(source)):
            try:
                kind, bases = _loss_of(own[name], by_name)
                parents = [source for base in bases if (source := generic.get(base) or own.get(base))]
                inherited = [_loss_of(source, by_name)[0] for source in parents]
            except SyntaxError:  # cut within a string
                continue
            refused = any("accepts_loss_kwargs = False" in source for source in (own[name], *parents))
            if (kind := kind or next(filter(None, inherited), "")) and "labels" in "".join([own[name], *parents]):
                yield name, MEAN if refused else kind


def _fields(package: Path) -> Iterator[str]:
    tree = ast.parse((package / "training_args.py").read_bytes())
    (arguments,) = (one for one in tree.body if isinstance(one, ast.ClassDef) and one.name == "TrainingArguments")
    for field in (one for one in arguments.body if isinstance(one, ast.AnnAssign)):
        if not (name := ast.unparse(field.target)).startswith("_"):
            yield name


def _renamed(package: Path) -> Iterator[str]:
    if (table := package / "conversion_mapping.py").exists():
        yield from re.findall(r'(?m)(?:^ {4,8}"|mapping\[")([\w-]+)"(?:: |\] \+?=)', table.read_text(encoding="utf-8"))
    for path in package.glob("models/*/modeling_*.py"):
        if "_checkpoint_conversion_mapping" in path.read_text(encoding="utf-8"):
            own = re.compile(r"_checkpoint_conversion_mapping = \{\s*[^}\s]")
            yield from (name for name, source in _classes(path).items() if own.search(source))


def _model_types(package: Path) -> Iterator[str]:
    for path in (package / "models" / "auto").glob("*.py"):
        yield from re.findall(r'\(\s*"([\w-]+)",\s*"\w+Config",?\s*\)', path.read_text(encoding="utf-8"))


def _histories(by_release: dict[str, dict[str, str]]) -> dict[str, str]:
    """Names by their history, such as "4.46.0=m 5.0.0=k"."""
    grouped: dict[str, list[str]] = {}
    for name in sorted({name for values in by_release.values() for name in values}):
        changes, before = [], ""
        for version, values in by_release.items():
            if (value := values.get(name, "")) != before:
                changes.append(f"{version}={value}")
            before = value
        grouped.setdefault(" ".join(changes), []).append(name)
    return {history: " ".join(names) for history, names in sorted(grouped.items())}


def main() -> None:
    """Write the files."""
    model_types: dict[str, dict[str, str]] = {}
    tables: dict[str, dict[str, dict[str, str]]] = {"fields": {}, "losses": {}, "renamed": {}}
    for version in RELEASES["transformers"]:
        package = unpacked("transformers", version) / "transformers"
        tables["fields"][version] = dict.fromkeys(_fields(package), "y")
        model_types[version] = dict.fromkeys(_model_types(package), "y")
        if Span("4.46.0").covers(version):
            tables["losses"][version] = dict(_losses(package, version))
            tables["renamed"][version] = dict.fromkeys(_renamed(package), "y")
        print(version, flush=True)
    FILE.write_text(json.dumps({name: _histories(table) for name, table in tables.items()}, indent=1) + "\n")
    architectures.FILE.write_text(json.dumps(_histories(model_types), indent=1) + "\n")


if __name__ == "__main__":
    main()
