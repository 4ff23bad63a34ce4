"""What transformers 5 ignores of a model of 4. `python -m tools.ignored_settings` writes the file.

By model type it has the config keys that are `ignored`, each with its default and the first release that ignores it;
whether `head_mask` was dropped; in which directions a tiny model was `checked` to give the same answer; and whether
its tensors have the `same_names`.
"""

from __future__ import annotations

import json
import pkgutil
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from compatfix.core.releases import RELEASES
from compatfix.files.formats import configs
from compatfix.files.formats.json_files import Json

FILE = Path(__file__).with_suffix(".json")
UP, DOWN = "up", "down"


class Setting(NamedTuple):
    """One that releases ignore `since` a version."""

    key: str
    value: object
    since: str

    def __str__(self) -> str:
        last = RELEASES["transformers"][RELEASES["transformers"].index(self.since) - 1]
        return f"transformers ignores {self.key}={self.value!r} from {self.since}; the last release with it is {last}"


@cache
def _table() -> dict[str, Any]:
    return dict(json.loads(pkgutil.get_data(__package__, FILE.name) or ""))


def entry(model_type: object) -> dict[str, Any]:
    """Empty if nothing is known of it."""
    return dict(_table().get(str(model_type), {}))


def settings_in(config: Json) -> list[Setting]:
    """Those that this config, or a part of it, sets to something else than the default."""
    return [
        Setting(path + key, node[key], since)
        for path, node in ([] if "auto_map" in config else configs.nodes(config))
        for key, (default, since) in entry(node.get("model_type")).get("ignored", {}).items()
        if node.get(key) not in (None, default)
    ]
