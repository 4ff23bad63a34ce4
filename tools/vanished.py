"""List what transformers, accelerate, TRL and PEFT have removed since early 2023, by how much training code uses it.

    python -m tools.vanished FOLDER...

Each folder is one project's scripts and notebooks. An entry is ranked by the projects, then the files, that use it.
"""

from __future__ import annotations

import argparse
import ast
import json
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from compatfix.core.releases import RELEASES
from tools import surface

_TRL = """
    0.4.7 0.5.0 0.6.0 0.7.0 0.7.1 0.7.2 0.7.3 0.7.4 0.7.5 0.7.6 0.7.7 0.7.8 0.7.9 0.7.10 0.7.11 0.8.0 0.8.1 0.8.2
    0.8.3 0.8.4 0.8.5 0.8.6 0.9.2 0.9.3 0.9.4 0.9.6 0.10.1 0.11.0 0.11.1 0.11.2 0.11.3 0.11.4 0.12.0 0.12.1 0.12.2
    0.13.0 0.14.0 0.15.0 0.15.1 0.15.2 0.16.0 0.16.1 0.17.0 0.18.0 0.18.1 0.18.2 0.19.0 0.19.1 0.20.0 0.21.0 0.22.0
    0.22.1 0.22.2 0.23.0 0.23.1 0.24.0 0.25.0 0.25.1 0.26.0 0.26.1 0.26.2 0.27.0 0.27.1 0.27.2 0.28.0 0.29.0 0.29.1
    1.0.0 1.1.0 1.2.0 1.3.0 1.4.0 1.5.0 1.5.1 1.6.0 1.7.0 1.7.1 1.8.0 1.9.0 1.9.1 1.9.2 1.10.0 1.11.0 1.12.0 1.13.0
    1.14.0 1.14.1 1.14.2 1.15.0 1.16.0 1.17.1 1.20.0 1.21.0
"""


def _minors(package: str) -> list[str]:
    return [one for one in RELEASES[package] if one.endswith(".0")]


HISTORY = {
    "transformers": ["4.26.1", "4.28.1", "4.30.2", "4.31.0", "4.33.3", "4.34.1", *_minors("transformers"), "5.27.1"],
    "accelerate": ["0.16.0", "0.18.0", *_minors("accelerate")],
    "trl": _TRL.split(),
    "peft": RELEASES["peft"],
}


def vanished(package: str) -> dict[str, tuple[str, str]]:
    """For each entry that the newest release lacks: the last release with it, and the next."""
    releases, found = HISTORY[package], {}
    for last, following in zip(releases, releases[1:]):
        found.update(dict.fromkeys(surface.of(package, last) - surface.of(package, following), (last, following)))
    newest = surface.of(package, releases[-1])
    return {entry: between for entry, between in found.items() if entry not in newest}


def _trees(path: Path) -> Iterator[ast.AST]:
    texts = [path.read_text(errors="replace")]
    if path.suffix == ".ipynb":
        cells = [cell["source"] for cell in json.loads(texts[0]).get("cells", []) if cell["cell_type"] == "code"]
        texts = ["".join(line for line in cell if not line.lstrip().startswith(("!", "%"))) for cell in cells]
    for text in texts:
        try:
            yield ast.parse(text)
        except SyntaxError:
            continue


def uses(path: Path) -> Iterator[str]:
    """A file's imports, attributes and keywords, spelled as `_key` spells an entry."""
    for node in (node for tree in _trees(path) for node in ast.walk(tree)):
        if isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}:{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield from (f"{ast.unparse(node.value)}:{node.attr}", f".{node.attr}")
        elif isinstance(node, ast.Call):
            called = ast.unparse(node.func).rpartition(".")[2]
            yield from (f"{called}({keyword.arg}=)" for keyword in node.keywords)


def _key(entry: str) -> str:
    """Without running a script the class of an object is not known, so members go by their name alone."""
    if "(" in entry:
        return entry.rpartition(".")[2]
    return "." + entry.partition(".")[2] if entry[0].isupper() else entry


def main() -> None:
    """Print the ranking."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    warnings.simplefilter("ignore")
    users: dict[str, set[tuple[Path, Path]]] = defaultdict(set)
    for folder in parser.parse_args().folders:
        for path in (*folder.rglob("*.py"), *folder.rglob("*.ipynb")):
            for use in uses(path):
                users[use].add((folder, path))
    for package in HISTORY:
        # A member's name that some class still has says nothing about which class a script means.
        alive = {_key(entry) for one in HISTORY for entry in surface.of(one, HISTORY[one][-1]) if "(" not in entry}
        ranked = [
            (len({folder for folder, _ in files}), len(files), entry, between)
            for entry, between in vanished(package).items()
            if (files := users.get(_key(entry))) and _key(entry) not in alive
        ]
        for projects, files, entry, (last, following) in sorted(ranked, reverse=True):
            print(f"{projects:3} {files:4}  {entry}  {package} {last} -> {following}")


if __name__ == "__main__":
    main()
