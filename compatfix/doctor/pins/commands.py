"""The commands that install packages, in a Dockerfile, a notebook or a shell script. None is run."""

from __future__ import annotations

import os
import re
import shlex
import string
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby, takewhile

from packaging.specifiers import SpecifierSet

from compatfix.doctor.pins import conda, projects, requirements
from compatfix.doctor.pins.claims import Claim, as_alternatives, package_named, unread
from compatfix.source.files import BadInput, File, read

_MAX_COMMAND, _MAX_IN_ALL = 20_000, 200_000  # characters
# By program: the verbs that install, and those that remove.
_VERBS = {
    "pip": (("install",), ("uninstall",)),
    **dict.fromkeys(("conda", "mamba", "micromamba"), (("install", "create"), ("uninstall", "remove"))),
    **dict.fromkeys(("poetry", "pdm", "pixi", "rye"), (("add",), ("remove",))),
    "pipenv": (("install",), ("uninstall",)),
    "uv": (("add", "run"), ("remove",)),
    "uvx": (("uvx",), ()),
}
_CONDA = ("conda", "mamba", "micromamba", "pixi")
_INSTALLS = (
    r"\b(?:pip[\d.]*|pipenv|conda|mamba|micromamba)[\s\"'][^\n#]{0,200}?\b(?:install|create|uninstall)\b"
    r"|\b(?:uv|poetry|pdm|pixi|rye|conda|mamba|micromamba)[\s\"'][^\n#]{0,200}?\b(?:add|remove)\b"
    r"|\buvx?[\s\"'][^\n#]{0,200}?(?:--with|-w\b)"
)
_PROGRAM = re.compile(rf"(?:.*[/!%\[(])?({'|'.join(_VERBS)})[\d.]*,?")
_ASSIGNMENT = re.compile(r"\s*(?:(?:ARG|ENV|export)\s|[A-Za-z_]\w*=)", re.IGNORECASE)
_POETRYS = re.compile(r"([\w.-]+)(?:\[[\w, -]*\])?(?:[@:]|=(?!=))(latest|[\d^~<>=!*][^/]*)")  # name@^1.2
_ELSE = re.compile(r"\s*(else|elif)\b")
_WITH_DEFAULT = re.compile(r"\$\{(\w+):?-([^}$]*)\}")
_FILES = {  # whether it only constrains
    **dict.fromkeys(("-r", "--requirement", "--requirements", "--with-requirements"), False),
    **dict.fromkeys(("-c", "--constraint", "--constraints"), True),
}
_VALUED = """
    -i --index-url --extra-index-url --index -f --find-links -t --target --no-binary --only-binary --prefix --root
    --src --cache-dir --python -p -n --name -c --channel -C --config-settings --trusted-host --group -G
    --optional --extra --extras -E --source --feature --platform --package --project --directory --script --rev --tag
    --branch --default-index --marker
"""


def recognises(file: File) -> bool:
    """Whether a line of the file installs packages."""
    return file.has(r"[^#\n]{0,200}?" + _INSTALLS)


def claims(file: File) -> list[Claim]:
    """What is installed once every command has run."""
    return _installed(file, ((file.at(number), line) for number, line in _joined(file.text)))


def of_cells(file: File, cells: list[tuple[int, str]]) -> list[Claim]:
    """The same for a notebook's code cells."""
    lines = ((f"{file.name}, cell {cell}:{number}", line) for cell, text in cells for number, line in _joined(text))
    return _installed(file, lines)


def _joined(text: str) -> Iterator[tuple[int, str]]:
    start, parts = 0, []
    for number, line in enumerate([*text.split("\n"), ""], 1):
        if not line.lstrip().startswith("#"):  # a Dockerfile allows a comment within a command
            start = start or number
            parts.append(line.rstrip().removesuffix("\\"))
            if not line.rstrip().endswith("\\"):
                yield start, "".join(parts)
                start, parts = 0, []


def _installed(file: File, lines: Iterable[tuple[str, str]]) -> list[Claim]:
    state: dict[str, list[Claim]] = {}
    variables: dict[str, str] = {}
    copied: dict[str, str] = {}  # a file's name in the image, and beside the Dockerfile
    in_all = 0
    other_branch: int | None = None  # the indent of an `else` that has not ended
    for where, line in lines:
        indent = len(line) - len(line.lstrip())
        if _ELSE.match(line):
            other_branch = indent
        elif other_branch is not None and line.strip() and indent <= other_branch:
            other_branch = None
        copies = line.lstrip().upper().startswith(("COPY ", "ADD "))
        installs = re.search(_INSTALLS, line[:_MAX_COMMAND])
        if not installs and not (len(line) < 1000 and (copies or _ASSIGNMENT.match(line))):
            continue
        in_all += len(line)
        if len(line) > _MAX_COMMAND or in_all > _MAX_IN_ALL:
            raise BadInput(
                f"{where}: past the limit of {_MAX_COMMAND:,} characters a command, or {_MAX_IN_ALL:,} in all"
            )
        line = _WITH_DEFAULT.sub(lambda found: variables.get(found[1], found[2]), line)
        for words in _commands(string.Template(line).safe_substitute(variables), where):
            if copies:
                paths = [word for word in words[1:] if not word.startswith("--")]
                copied.update({os.path.basename(paths[-1]) or os.path.basename(path): path for path in paths[:-1]})
                continue
            if words[0].upper() == "ENV" and len(words) == 3 and "=" not in words[1]:
                words = [f"{words[1]}={words[2]}"]
            pairs = (word.partition("=") for word in words)
            variables.update({name: value[:1000] for name, _, value in pairs if value and value[0] != "="})
            asked, before = list(_of_command(file, words, where, copied)), dict(state)
            _apply(state, asked, bool({"-U", "--upgrade"} & set(words)))
            if other_branch is not None or words[:1] == ["else"]:  # either version may be the one
                for package in before.keys() & {one.package for one in asked if one.version}:
                    if pins := [one for one in before[package] if one.version]:
                        state[package] = as_alternatives([*pins, *state[package]])
    return [one for found in state.values() for one in found]


def _apply(state: dict[str, list[Claim]], asked: list[Claim], upgrades: bool) -> None:
    """A later command replaces a version, unless the one that is there satisfies it."""
    for package in dict.fromkeys(one.package for one in asked):
        now = [one for one in asked if one.package == package]
        before = [one for one in state.get(package, ()) if not one.absent and not one.guess]
        moves = any(one.version or one.absent or (not one.guess and (one.hidden or upgrades)) for one in now)
        pins = [one.version for one in before if one.version][:1]
        fits = all(SpecifierSet(one.specifier).contains(pin, prereleases=True) for one in now for pin in pins)
        if before and all(one.constraint for one in now):
            continue
        state[package] = now if moves or not fits or not before else [*before, *now]


def _commands(line: str, where: str) -> Iterator[list[str]]:
    lexer = shlex.shlex(line.replace("`", " "), posix=True, punctuation_chars=";&|")
    lexer.whitespace_split, lexer.commenters = True, ""  # `#egg=` starts no comment
    words = []
    try:
        for word in lexer:
            if word.startswith("#"):
                break
            words.append(word)
    except ValueError as error:
        if any(map(_PROGRAM.fullmatch, words)):
            raise BadInput(f"{where}: the command has a quote that is not closed") from error
    for is_separator, group in groupby(words, lambda word: not word.strip(";&|")):
        if not is_separator:
            command = list(group)
            nested = [word for word in command if re.search(_INSTALLS, word) and len(word) < len(line)]  # sh -c "..."
            yield from (inner for word in nested[:1] for inner in _commands(word, where)) if nested else [command]


def _of_command(file: File, words: list[str], where: str, copied: dict[str, str]) -> Iterator[Claim]:
    """A command can hold another, as `uv run --with peft pip install trl` does."""
    words = list(map(_bare, words))
    starts = [(place, found[1]) for place, word in enumerate(words) if (found := _PROGRAM.fullmatch(word))]
    for start, program in starts:
        installs, removes = _VERBS[program]
        own = [program, *takewhile(lambda word: word not in _VERBS, words[start + 1 :])]
        verb = next((one for one in own if one in (*installs, *removes)), None)
        if verb is None or "echo" in words[:start]:
            continue
        given = words[start + own.index(verb) + 1 :]
        if verb in ("run", "uvx"):
            yield from _of_arguments(file, "pip", _brought_along(given), where, copied)
            continue
        program = "pip" if program == "pixi" and "--pypi" in words else program
        if verb in removes:
            names = (package_named(word, program in _CONDA) for word in given)
            yield from (Claim(package, where, absent=True) for package in names if package)
        else:
            yield from _of_arguments(file, program, given, where, copied)
        return


def _brought_along(words: list[str]) -> Iterator[str]:
    """What `uv run` installs for its command, as pip would be told it."""
    rest = iter(words)
    for word in rest:
        option, _, value = word.partition("=")
        if option in ("--with", "-w"):
            yield from re.split(r",\s*(?=[A-Za-z])(?![^\[]*\])", value or next(rest, ""))
        elif option == "--with-requirements":
            yield from (option, value or next(rest, ""))


def _of_arguments(
    file: File, program: str, words: Iterable[str], where: str, copied: dict[str, str]
) -> Iterator[Claim]:
    is_pip, rest = program not in _CONDA, iter(words)
    for word in rest:
        option, _, value = word.partition("=") if word.startswith("--") else (word[:2], "", word[2:])
        if is_pip and re.fullmatch(r"-[qUv]+r", word):
            option, value = "-r", ""
        if is_pip and option in _FILES:
            found = _of_file(file, value or next(rest, ""), where, copied)
            yield from (one._replace(constraint=one.constraint or _FILES[option]) for one in found)
        elif word in _VALUED.split():
            next(rest, None)
        elif program == "poetry" and (ranged := _POETRYS.fullmatch(word)):
            if package := package_named(ranged[1]):
                yield projects.of_range(package, ranged[2].replace("latest", "*"), where)
        elif not word.startswith("-") and (claim := _of_word(word, where, is_pip)):
            yield claim


def _bare(word: str) -> str:
    """Less what a list or a call puts after it: `RUN ["pip", "install", ...]`, `subprocess.run([...])`."""
    word = word.rstrip(",")
    for opening, closing in ("()", "[]"):
        if word.count(closing) > word.count(opening):
            word = word.removesuffix(closing)
    return word


def _of_word(word: str, where: str, is_pip: bool) -> Claim | None:
    if not is_pip:
        return conda.of_spec(word, where)
    if package_named(re.split(r"[^\w.-]", word)[0]):
        return requirements.of_requirement(word, where)
    with suppress(BadInput):  # a redirection, or the value of an option that is not known here
        return requirements.of_requirement(word, where)
    return None


def _of_file(file: File, path: str, where: str, copied: dict[str, str]) -> Iterable[Claim]:
    """An absolute path is one of another machine, so only its name is looked for."""
    name = os.path.basename(path)
    places = [copied.get(name), *([] if os.path.isabs(path) else [path]), name]
    for place in () if "://" in path else map(file.beside, filter(None, places)):
        if os.path.isfile(place):
            return requirements.claims(read(place, where))
    return unread(where, f"{name.partition('?')[0][:80]}, which is not beside this file")
