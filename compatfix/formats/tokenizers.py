"""Adds what earlier releases need of a tokenizer's files."""

from __future__ import annotations

import json
from pathlib import Path

from compatfix.errors import CompatfixError
from compatfix.formats import renamed
from compatfix.formats.folder import DIFFERS, FAILS, SAME, Change, Folder
from compatfix.formats.json_files import Json

FILE, RULES, TEMPLATE = "tokenizer_config.json", "tokenizer.json", "chat_template.jinja"
VOCABULARY_FILES = ("vocab.json", "merges.txt", "vocab.txt")
_PLAIN = "PreTrainedTokenizerFast"  # every release has it, and it takes tokenizer.json as it is
_STANDARD = tuple(f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))


def family(config: Json) -> str:
    """Such as "Llama"."""
    return str(config.get("tokenizer_class")).removesuffix("Fast").removesuffix("Tokenizer")


def is_from_5(config: Json) -> bool:
    """Only transformers 5 writes this key."""
    return "backend" in config


def translate(folder: Folder, templates: bool = True) -> None:
    """The keys of tokenizer_config.json."""
    config = folder.json(FILE)
    if config is None:
        return
    if templates:
        translate_chat_template(folder)
    if is_from_5(config):
        _special_tokens(folder, config)
        _tokenizer_class(folder, config)
        _ends(folder, config)


def _text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        raise CompatfixError(f"cannot read {file}: {getattr(error, 'strerror', None) or error}") from error


def chat_templates(folder: Folder) -> dict[str, str]:
    """Those that lie in files of their own, by name."""
    named = sorted(folder.path.glob("additional_chat_templates/*.jinja")) if folder.path else []
    files = {"default": folder.find(TEMPLATE), **{file.stem: file for file in named}}
    return {name: _text(file) for name, file in files.items() if file}


def translate_chat_template(folder: Folder) -> None:
    """A release that knows the files prefers them to this key."""
    if (config := folder.json(FILE)) is not None and (found := chat_templates(folder)):
        is_single = list(found) == ["default"]
        value = found["default"] if is_single else [{"name": name, "template": text} for name, text in found.items()]
        if config.get("chat_template") is None:
            config.pop("chat_template", None)
        folder.set(
            config, Change(FILE, "chat_template", value, None, DIFFERS, "4.47.0" if is_single else "4.52.0"), TEMPLATE
        )


def _special_tokens(folder: Folder, config: Json) -> None:
    """`extra_special_tokens` is a list from 5.0. Before, it held the named ones, and the list had another key."""
    if isinstance(extra := config.get("extra_special_tokens"), list):
        folder.replace(
            config,
            Change(
                FILE, "additional_special_tokens", extra or config.get("additional_special_tokens") or [], None, DIFFERS
            ),
        )
        folder.replace(config, Change(FILE, "extra_special_tokens", None, extra, FAILS, is_removal=True))
    keys = (key for key, value in config.items() if key.endswith("_token") and isinstance(value, str))
    if (named := {key: config[key] for key in keys if key not in _STANDARD}) and "extra_special_tokens" not in config:
        folder.replace(config, Change(FILE, "extra_special_tokens", named, None, DIFFERS))


def _tokenizer_class(folder: Folder, config: Json) -> None:
    name, prefix = config.get("tokenizer_class"), config.get("add_prefix_space")
    asks_for_slow = family(config) in renamed.NEEDS_SLOW_FOR_PREFIX and prefix is not None and folder.find(RULES)
    if asks_for_slow and prefix:
        folder.replace(config, Change(FILE, "add_prefix_space", None, prefix, FAILS, is_removal=True))
    elif asks_for_slow or name == "TokenizersBackend":
        folder.replace(config, Change(FILE, "tokenizer_class", _PLAIN, name, FAILS))
    if config.get("tokenizer_class") == _PLAIN and "model_input_names" not in config:
        names = ["input_ids", "attention_mask"]
        folder.replace(config, Change(FILE, "model_input_names", names, [*names, "token_type_ids"], DIFFERS))


def _ends(folder: Folder, config: Json) -> None:
    """transformers 5 keeps only the post-processor, which these classes of 4 replace by their own."""
    if family(config) not in renamed.ADDS_BOS or {"add_bos_token", "add_eos_token"} <= config.keys():
        return
    if (rules := folder.json(RULES)) is None:
        return
    processor = rules.get("post_processor") or {}
    single: list[Json] = next(
        (one["single"] for one in processor.get("processors", [processor]) if one.get("single")), [{}]
    )
    for key, piece, default in (
        ("add_bos_token", single[0], renamed.ADDS_BOS[family(config)]),
        ("add_eos_token", single[-1], False),
    ):
        folder.set(config, Change(FILE, key, "SpecialToken" in piece, default, DIFFERS), f"{RULES}'s post_processor")


def vocabulary_files(config: Json) -> tuple[str, ...]:
    """Those that the slow form of this tokenizer reads, where tokenizer.json has exactly their content."""
    return renamed.VOCABULARY_FILES.get(family(config), ()) if config.get("backend") == "tokenizers" else ()


def add_vocabulary(folder: Folder) -> None:
    """From tokenizer.json, where the folder lacks it."""
    wanted = vocabulary_files(folder.json(FILE) or {})
    if not wanted or all(map(folder.find, wanted)) or (rules := folder.json(RULES)) is None:
        return
    model, texts = rules["model"], {}
    if model.get("type") == "BPE":
        pairs = [one if isinstance(one, str) else " ".join(one) for one in model["merges"]]
        texts = {
            "vocab.json": json.dumps(model["vocab"], ensure_ascii=False),
            "merges.txt": "\n".join(["#version: 0.2", *pairs, ""]),
        }
    elif model.get("type") == "WordPiece" and sorted(model["vocab"].values()) == list(range(len(model["vocab"]))):
        texts = {"vocab.txt": "".join(f"{token}\n" for token in sorted(model["vocab"], key=model["vocab"].get))}
    effect = FAILS if family(folder.json(FILE) or {}) == "Whisper" else SAME  # its processor takes the slow class
    for name in (name for name in wanted if name in texts and not folder.find(name)):
        folder.add_file(Change(name, "", f"the vocabulary of {RULES}", None, effect), texts[name].encode())
