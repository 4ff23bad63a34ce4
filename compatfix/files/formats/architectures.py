"""Which releases have which model types. `python -m tools.release_facts` writes the file.

It maps a history such as "4.50.0=y 5.0.0=" (there from 4.50.0, gone from 5.0.0) to the model types that share it.
"""

from __future__ import annotations

import json
import re
from functools import cache
from pathlib import Path

from compatfix.core.versions import Span

FILE = Path(__file__).with_suffix(".json")
LAST_OF_4, _PARTS_REGISTERED = "4.57.6", "5.6.0"


@cache
def _spans() -> dict[str, Span]:
    spans = {}
    for history, model_types in json.loads(FILE.read_bytes()).items():
        first, *later = (change.partition("=") for change in history.split())
        gone = later[-1][0] if later and not later[-1][2] else None
        spans.update(dict.fromkeys(model_types.split(), Span(first[0], gone)))
    for model_type, span in spans.items():  # the parts of a composite model existed before they were registered
        whole = re.sub(r"_(text|vision|audio)(_model|_config)?$", "", model_type)
        if span.first == _PARTS_REGISTERED and whole in spans:
            spans[model_type] = span._replace(first=spans[whole].first)
    return spans


def releases(model_type: object) -> Span | None:
    """The supported releases that have it; None for a user's own, or one that is newer than all of them."""
    return _spans().get(str(model_type))


def is_shared(model_type: object) -> bool:
    """Whether transformers 4 has it too, so that `python -m tools.renamed_settings` checks its older keys."""
    span = releases(model_type)
    return bool(span and span.covers(LAST_OF_4))
