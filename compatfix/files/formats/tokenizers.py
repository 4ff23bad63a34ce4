"""Adds what earlier releases need of a tokenizer's files."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from compatfix.errors import CompatfixError
from compatfix.files.formats import renamed, vocabularies
from compatfix.files.formats.folder import DIFFERS, EVERY_RELEASE, FAILS, SAME, Change, Folder
from compatfix.files.formats.json_files import Json

FILE, RULES, TEMPLATE = "tokenizer_config.json", "tokenizer.json", "chat_template.jinja"
VOCABULARY_FILES = ("vocab.json", "merges.txt", "vocab.txt")
_PLAIN = "PreTrainedTokenizerFast"  # every release has it, and it takes tokenizer.json as it is
_PREFIX = "add_prefix_space"
_STANDARD = tuple(f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))


def family(config: Json) -> str:
    """Such as "Llama"."""
    return str(config.get("tokenizer_class")).removesuffix("Fast").removesuffix("Tokenizer")


def is_from_5(config: Json) -> bool:
    """Only transformers 5 writes this key."""
    return "backend" in config


def translate(folder: Folder, templates: bool = True, has_sentencepiece: bool = True) -> None:
    """The keys of tokenizer_config.json. Unless that is known, the reader is taken to have sentencepiece."""
    config = folder.json(FILE)
    if config is None:
        return
    if templates:
        translate_chat_template(folder)
    if is_from_5(config):
        _special_tokens(folder, config)
        _prefix_space(folder, config, has_sentencepiece)
        _ends(folder, config)
        if config.get("tokenizer_class") in ("TokenizersBackend", _PLAIN):  # in transformers 5 they are one class
            _plain_class(folder, config)


def replace_class(folder: Folder) -> None:
    """After `translate`, where the class of transformers 4 cannot be this tokenizer, take tokenizer.json as it is.

    Only for a copy that transformers 4 reads: in a saved file, transformers 5 would lose the class too.
    """
    config, obstacles = folder.json(FILE) or {}, [change.key for change in folder.changes if change.obstacle]
    if not obstacles:
        return
    if family(config) in renamed.PADS_LEFT and "padding_side" not in config:
        folder.replace(config, Change(FILE, "padding_side", "left", "right", DIFFERS))
    if _PREFIX in obstacles:  # for code that names the class itself
        folder.replace(config, Change(FILE, _PREFIX, None, config[_PREFIX], FAILS, is_removal=True))
    _plain_class(folder, config)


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
    # In transformers 5 that dict would win over a keyword of `from_pretrained`, so it is not saved.
    if (named := _named_tokens(config)) and "extra_special_tokens" not in config:
        change = Change(FILE, "extra_special_tokens", named, None, DIFFERS)
        if folder.for_reader:
            folder.replace(config, change)
        else:
            folder.leave_to_reader(change, "a tokenizer has such tokens as attributes only if they are under this key")


def _named_tokens(config: Json) -> Json:
    keys = (key for key, value in config.items() if key.endswith("_token") and isinstance(value, str))
    return {key: config[key] for key in keys if key not in _STANDARD}


def undo_harm(folder: Folder) -> None:
    """Take back what compatfix 1.4.0 wrote, and a save no longer gets."""
    config, key = folder.json(FILE) or {}, "extra_special_tokens"
    if is_from_5(config) and config.get(key) and config[key] == _named_tokens(config):
        folder.replace(config, Change(FILE, key, None, config[key], SAME, EVERY_RELEASE, is_removal=True))


def list_added_tokens(folder: Folder, tokens: Callable[[], Json] | None = None) -> None:
    """A converter prefers a SentencePiece model to tokenizer.json, and then takes the added tokens from this key."""
    config, key = folder.json(FILE) or {}, "added_tokens_decoder"
    has_model = folder.path and any(folder.path.glob("*.model"))
    if has_model and is_from_5(config) and key not in config and folder.find(RULES):
        listed = tokens() if tokens else _added_tokens(folder.json(RULES) or {})
        folder.replace(config, Change(FILE, key, listed, None, SAME))


def _added_tokens(rules: Json) -> Json:
    return {str(token["id"]): {key: token[key] for key in token if key != "id"} for token in rules["added_tokens"]}


def _plain_class(folder: Folder, config: Json) -> None:
    if (name := config.get("tokenizer_class")) != _PLAIN:
        folder.replace(config, Change(FILE, "tokenizer_class", _PLAIN, name, FAILS))
    if "model_input_names" not in config:
        names = ["input_ids", "attention_mask"]
        folder.replace(config, Change(FILE, "model_input_names", names, [*names, "token_type_ids"], DIFFERS))


def _prefix_space(folder: Folder, config: Json, has_sentencepiece: bool) -> None:
    """Given this key, these classes of 4 ignore tokenizer.json. It can go where 5 builds the same without it."""
    name, prefix = family(config), config.get(_PREFIX)
    if name not in renamed.NEEDS_SLOW_FOR_PREFIX or prefix is None or not folder.find(RULES):
        return
    if prefix or name in renamed.IGNORES_PREFIX:
        folder.replace(config, Change(FILE, _PREFIX, None, prefix, FAILS, is_removal=True))
    elif not folder.find(model := renamed.NEEDS_SLOW_FOR_PREFIX[name]) or not has_sentencepiece:
        folder.leave_to_reader(Change(FILE, _PREFIX, prefix, None, FAILS), f"that needs {model}")


def _ends(folder: Folder, config: Json) -> None:
    """transformers 5 keeps only the post-processor, which these classes of 4 replace by their own."""
    if family(config) not in renamed.ADDS_BOS or (rules := folder.json(RULES)) is None:
        return
    processor = rules.get("post_processor") or {}
    template: Json = next((one for one in processor.get("processors", [processor]) if one.get("single")), {})
    single, pair = (
        [(piece.get("SpecialToken") or piece["Sequence"])["id"] for piece in template.get(key, ())] or default
        for key, default in (("single", ["A"]), ("pair", ["A", "B"]))
    )
    bos, eos = (
        [end] if end != "A" and end == _content(config.get(key, end)) else []
        for key, end in (("bos_token", single[0]), ("eos_token", single[-1]))
    )
    if not {"add_bos_token", "add_eos_token"} <= config.keys():
        for key, end, default in (
            ("add_bos_token", bos, renamed.ADDS_BOS[family(config)]),
            ("add_eos_token", eos, False),
        ):
            folder.set(config, Change(FILE, key, bool(end), default, DIFFERS), f"{RULES}'s post_processor")
    if (single, pair) != ([*bos, "A", *eos], [*bos, "A", *eos, *bos, "B", *eos]):
        given = {"single": " ".join(single), "pair": " ".join(pair)}
        reason = f"{config['tokenizer_class']} can only put bos_token and eos_token around each text"
        folder.leave_to_reader(Change(RULES, "post_processor", given, None, DIFFERS), reason)


def _content(token: object) -> object:
    return token.get("content") if isinstance(token, dict) else token


def vocabulary_files(config: Json) -> tuple[str, ...]:
    """Those that the slow form of this tokenizer reads, where tokenizer.json has exactly their content."""
    return renamed.VOCABULARY_FILES.get(family(config), ()) if config.get("backend") == "tokenizers" else ()


def add_vocabulary(folder: Folder) -> None:
    """From tokenizer.json, where the folder lacks it."""
    wanted = vocabulary_files(folder.json(FILE) or {})
    if not wanted or all(map(folder.find, wanted)) or (rules := folder.json(RULES)) is None:
        return
    texts = vocabularies.texts(rules)
    effect = FAILS if family(folder.json(FILE) or {}) == "Whisper" else SAME  # its processor takes the slow class
    for name in (name for name in wanted if name in texts and not folder.find(name)):
        folder.add_file(Change(name, "", f"the vocabulary of {RULES}", None, effect), texts[name].encode())
