"""The writer: a save also holds what releases from 4.46 read. `formats` knows the spellings."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from compatfix.core import messages
from compatfix.core.fix import Fix, source
from compatfix.core.versions import Span
from compatfix.files import saving

if TYPE_CHECKING:
    from compatfix.files.formats.folder import Folder
    from compatfix.files.formats.json_files import Json

_ID = "older-spellings"
_latest: dict[str, bytes] = {}


def _read(file: object) -> bytes:
    return Path(str(file)).read_bytes() if file and os.path.isfile(str(file)) else b""


def _note_earlier(save: saving.Save) -> None:
    from compatfix.files.formats import tokenizers

    save.notes[_ID] = _read(save.folder / tokenizers.RULES), _read(save.folder / tokenizers.FILE)


def _remove_stale(save: saving.Save, new_names: tuple[str, ...], original: Path | None) -> None:
    """The vocabulary files that are shown to be those of the tokenizer that this save has replaced."""
    from compatfix.files.formats import tokenizers, vocabularies

    earlier_rules, earlier_config = save.notes.get(_ID, (b"", b""))
    if not earlier_rules or earlier_rules == (rules := _read(save.folder / tokenizers.RULES)):
        return
    could_be_ours = b'"backend"' in earlier_config  # transformers 5 itself writes no such file
    for file in [*(save.folder / name for name in tokenizers.VOCABULARY_FILES), *save.folder.glob("*.model")]:
        content = _read(file)
        if not content or not vocabularies.belongs_to(earlier_rules, file.name, content):
            continue
        if vocabularies.belongs_to(rules, file.name, content):
            continue
        # A SentencePiece model cannot be made again, so it goes only if the original is elsewhere.
        is_copy = file.suffix != ".model" or original and _read(original) == content and not file.samefile(original)
        if file.name in new_names or could_be_ours and is_copy:
            file.unlink(missing_ok=True)
        else:
            messages.say_once(
                f"{file} belongs to the tokenizer that was saved there before. Slow tokenizers and converters would "
                "read it, so move or delete it."
            )


def _save_model(model: Any, path: Path) -> None:
    """That takes as long as the rest of the save, so the files of the latest tokenizer.json are kept for the next."""
    from compatfix.files.formats import json_files, tokenizers

    rules = _read(path / tokenizers.RULES)
    if rules and _latest.get(tokenizers.RULES) == rules:
        for name in _latest.keys() - {tokenizers.RULES}:
            json_files.replace(path / name, _latest[name])
        return
    written = {Path(file).name: _read(file) for file in model.save(str(path))}
    _latest.clear()
    _latest.update({**written, tokenizers.RULES: rules})


def _write_vocabulary(save: saving.Save, folder: Folder) -> None:
    """As transformers 4 wrote it. A SentencePiece model can be had exactly only as a copy."""
    from compatfix.files.formats import json_files, tokenizers, vocabularies

    tokenizer, path, config = save.saved, save.folder, folder.json(tokenizers.FILE) or {}
    if not tokenizers.is_from_5(config) or not hasattr(tokenizer, "backend_tokenizer"):
        return
    backend, names = tokenizer.backend_tokenizer, tokenizers.vocabulary_files(config)
    loaded_from, name = str(vars(tokenizer).get("vocab_file")), tokenizer.vocab_files_names.get("vocab_file", "")
    original = Path(loaded_from) if loaded_from.endswith(".model") else None
    # `train_new_from_iterator` keeps the `vocab_file` of the tokenizer that it started from.
    model = _read(original)
    has_model = bool(model) and name.endswith(".model") and vocabularies.has_pieces_of(backend, model)
    _remove_stale(save, (name,) if has_model else names, original)
    if any(map(folder.find, names)):
        tokenizers.add_vocabulary(folder)
    elif names and type(backend.model).__name__ in ("BPE", "WordPiece"):
        _save_model(backend.model, path)
    if has_model and not folder.find(name):
        json_files.replace(path / name, model)
    if spellings := vars(tokenizer).get("english_spelling_normalizer"):  # Whisper's
        json_files.replace(path / "normalizer.json", json.dumps(spellings, indent=2).encode())
        names = (*names, "normalizer.json")
    added = tokenizer.added_tokens_decoder
    tokenizers.list_added_tokens(folder, lambda: {str(at): token.__getstate__() for at, token in added.items()})
    save.added_files += [os.path.join(path, file) for file in (*names, *[name] * has_model)]


def _translate(save: saving.Save) -> None:
    from compatfix.files.formats import adapters, configs, processors, tokenizers
    from compatfix.files.formats.folder import Folder
    from compatfix.files.saving import reading_back

    is_main = save["is_main_process"] if save.kind is saving.MODEL else save.kwargs.get("is_main_process")
    by_model = (
        save.kind is saving.CONFIG and save.outer and save.outer.kind is saving.MODEL
    )  # that waits for the weights
    if is_main is False or by_model or save["filename_prefix"] and save.kind is saving.TOKENIZER:
        return
    folder = Folder.at(save.folder, is_fresh=True)
    if save.kind is saving.ADAPTER or getattr(save.saved, "_hf_peft_config_loaded", False):
        for adapter in (folder, *(Folder.at(save.folder / name, is_fresh=True) for name in save.saved.peft_config)):
            adapters.translate(adapter)
            _write(adapter, reading_back.adapter)
    elif save.kind is saving.TOKENIZER:
        _write_vocabulary(save, folder)
        tokenizers.translate(folder, templates=bool(save.saved.chat_template))
        _write(folder, reading_back.tokenizer)
    elif save.kind is saving.PROCESSOR:
        processors.translate(folder)
        _write(folder, partial(reading_back.processor, save.saved))
    elif saved := folder.json(configs.FILE):
        config = save.saved.config if save.kind is saving.MODEL else save.saved
        for part, _ in reading_back.shared_parts(config, saved):
            configs.translate(folder, type(config).__module__.startswith("transformers."), part)
        _write(folder, partial(reading_back.config, config))


def _write(folder: Folder, read: Callable[[Path], Json]) -> None:
    """Only if this release reads the result as it reads its own files."""
    from compatfix.files.formats.folder import SAME
    from compatfix.files.saving import reading_back

    if problem := reading_back.difference(folder, read):
        messages.say_once(
            f"the files are saved without the keys that earlier releases read ({_ID}), since with them {problem}. "
            "To load them on an earlier release, call compatfix.apply() there."
        )
        return
    folder.write()
    if folder.changes:
        messages.helped(_ID)
    if any(change.effect != SAME and not change.obstacle for change in folder.changes):
        messages.acted(_ID)


FIX = Fix(
    id=_ID,
    severity="lost-work",
    summary="A saved model, tokenizer or processor loads as something else on an earlier release, or not at all.",
    symptom="There, no message is printed and the outputs differ, as rope_theta or the chat template is lost. Or "
    'loading fails with "requires the protobuf library" or "Tokenizer class TokenizersBackend does not '
    'exist".',
    remedy="The files also get the keys and files that releases from 4.46 read. The tensors do not change.",
    upstream=source("transformers", "5.0.0", "modeling_rope_utils.py"),
    affects=({"transformers": Span("4.52.0")},),
    bites_if=[["served-on-earlier"]],
    hooks=(
        *saving.BEFORE.add(_note_earlier, saving.TOKENIZER),
        *saving.FILES.add(_translate, saving.MODEL, saving.CONFIG, saving.TOKENIZER, saving.PROCESSOR, saving.ADAPTER),
    ),
    only_if="what you save is loaded by an earlier release, as many servers and converters pin one",
)
