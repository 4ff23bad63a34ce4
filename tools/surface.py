"""The import paths, members and keywords of one release of a package, read from its source without importing it."""

from __future__ import annotations

import ast
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

CACHE = Path(".sweep", "sources")
# Of the several hundred architectures, those whose modules training code imports from.
_MODELS = {"auto", "bart", "bert", "bloom", "clip", "gpt2", "llama", "mistral", "opt", "qwen2", "roberta", "t5", "vit"}


def unpacked(package: str, version: str) -> Path:
    """The folder that holds the release, installed without its dependencies."""
    folder = CACHE / f"{package}-{version}"
    if not (folder / package).is_dir():
        install = ["uv", "-q", "pip", "install", "--python", sys.executable, "--no-deps", "--target", str(folder)]
        subprocess.run([*install, f"{package}=={version}"], check=True)
    return folder


def of(package: str, version: str) -> set[str]:
    """Entries such as `a.b`, `a.b:name`, `Class.member` and `Class.method(keyword=)`.

    Members and keywords go by the bare name of their class or function, so that a move does not hide them.
    """
    kept = CACHE / f"{package}-{version}.json"
    if not kept.exists():
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps(sorted(set(_entries(unpacked(package, version), package)))))
    return set(json.loads(kept.read_text()))


def _entries(folder: Path, package: str) -> Iterator[str]:
    for path in (folder / package).rglob("*.py"):
        parts = path.relative_to(folder).with_suffix("").parts
        if parts[:2] == ("transformers", "models") and parts[2] not in _MODELS:
            continue
        if parts[-1].startswith(("dummy_", "convert_", "modeling_tf_", "modeling_flax_", "modular_")):
            continue
        module = ".".join(parts).removesuffix(".__init__")
        yield module
        for node in _statements(ast.parse(path.read_bytes()).body):
            if package == module == "transformers" and (getattr(node, "module", None) or "").startswith("models."):
                continue  # later releases export these with a star
            yield from (f"{module}:{name}" for name in _bound(node))
            if isinstance(node, ast.FunctionDef):
                yield from _keywords(node.name, node)
            elif isinstance(node, ast.ClassDef):
                yield from _members(node)


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for node in body:
        if isinstance(node, (ast.If, ast.Try)):
            yield from _statements(node.body + node.orelse)
        else:
            yield node


def _bound(node: ast.stmt) -> list[str]:
    if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
        return [node.name]
    if isinstance(node, (ast.Import, ast.ImportFrom)):
        return [alias.asname or alias.name for alias in node.names]
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []
    return [target.id for target in targets if isinstance(target, ast.Name)]


def _members(cls: ast.ClassDef) -> Iterator[str]:
    for node in _statements(cls.body):
        for name in _bound(node):
            yield f"{cls.name}.{name}"
            if isinstance(node, ast.AnnAssign):
                yield f"{cls.name}({name}=)"
        if isinstance(node, ast.FunctionDef):
            yield from _keywords(cls.name if node.name == "__init__" else f"{cls.name}.{node.name}", node)


def _keywords(owner: str, function: ast.FunctionDef) -> Iterator[str]:
    """Its parameters, and what it takes out of `**kwargs` by name."""
    yield from (f"{owner}({one.arg}=)" for one in function.args.args + function.args.kwonlyargs)
    if function.args.kwarg:
        for call in (node for node in ast.walk(function) if isinstance(node, ast.Call)):
            popped = isinstance(call.func, ast.Attribute) and call.func.attr in ("pop", "get") and call.args
            if popped and getattr(call.func.value, "id", "") == function.args.kwarg.arg:
                yield from (f"{owner}({one.value}=)" for one in call.args[:1] if isinstance(one, ast.Constant))
