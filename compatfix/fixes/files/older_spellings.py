"""The writer: a save also holds what releases from 4.46 read. `formats` knows the spellings."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from compatfix import saving
from compatfix.core.record import Fix, source
from compatfix.core.versions import Span
from compatfix.runtime import messages

if TYPE_CHECKING:
    from compatfix.formats.folder import Folder

_ID = "older-spellings"


def _write_vocabulary(tokenizer: Any, folder: Folder, path: Path) -> None:
    """As transformers 4 wrote it. A SentencePiece model can be had exactly only as a copy."""
    from compatfix.formats import json_files, tokenizers

    config, original = folder.json(tokenizers.FILE) or {}, vars(tokenizer).get("vocab_file")
    if not tokenizers.is_from_5(config) or not hasattr(tokenizer, "backend_tokenizer"):
        return
    if tokenizers.vocabulary_files(config) and type(tokenizer.backend_tokenizer.model).__name__ in ("BPE", "WordPiece"):
        tokenizer.backend_tokenizer.model.save(str(path))
    name = tokenizer.vocab_files_names.get("vocab_file", "")
    if name.endswith(".model") and str(original).endswith(".model") and os.path.isfile(original):
        json_files.replace(path / name, Path(original).read_bytes())
    if spellings := vars(tokenizer).get("english_spelling_normalizer"):  # Whisper's
        json_files.replace(path / "normalizer.json", json.dumps(spellings, indent=2).encode())


def _translate(save: saving.Save) -> None:
    from compatfix.formats import adapters, configs, processors, tokenizers
    from compatfix.formats.folder import SAME, Folder

    is_main = save.argument(1, "is_main_process") if save.kind is saving.MODEL else save.kwargs.get("is_main_process")
    by_model = (
        save.kind is saving.CONFIG and save.outer and save.outer.kind is saving.MODEL
    )  # once the weights are there
    if is_main is False or by_model or save.argument(2, "filename_prefix") and save.kind is saving.TOKENIZER:
        return
    folders = [Folder.at(save.folder, is_fresh=True)]
    if save.kind is saving.ADAPTER or getattr(save.saved, "_hf_peft_config_loaded", False):
        folders += [Folder.at(save.folder / name, is_fresh=True) for name in save.saved.peft_config]
        for folder in folders:
            adapters.translate(folder)
    elif save.kind is saving.TOKENIZER:
        _write_vocabulary(save.saved, folders[0], save.folder)
        tokenizers.translate(folders[0], templates=bool(save.saved.chat_template))
    elif save.kind is saving.PROCESSOR:
        processors.translate(folders[0])
    else:
        config = save.saved.config if save.kind is saving.MODEL else save.saved
        configs.translate(folders[0], type(config).__module__.startswith("transformers."))
    for folder in folders:
        folder.write()
        if any(one.effect != SAME and not one.obstacle for one in folder.changes):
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
    hooks=saving.FILES.add(
        _ID, _translate, saving.MODEL, saving.CONFIG, saving.TOKENIZER, saving.PROCESSOR, saving.ADAPTER
    ),
    only_if="what you save is loaded by an earlier release, as many servers and converters pin one",
)
