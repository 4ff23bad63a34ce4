"""Checks the table of renamed settings on real releases, over the config of every architecture that they share.

    python -m tools.renamed_settings [OLD_RELEASE [NEW_RELEASE]]

The old release saves each config with other numbers than its defaults. The new one loads that and saves it with
compatfix. The old one, unpatched, must then read the same settings. It must also have the table's defaults.
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path
from typing import Any

from compatfix.core.releases import RELEASES
from compatfix.files.formats import configs
from tools import running

# Whether a head is tied follows from the weights, which tests/stack/files has.
_IDLE = ("tie_word_embeddings", "_name_or_path", "transformers_version", "model_type", "_attn_implementation_autoset")
_KNOWN = {
    "bamba": "transformers 5 always rotates half of each head",
    "lightglue": "4.57 fails on the config of its detector, as transformers 5 saves that",
    "csm": "transformers 5 saves it as tied, which 4 refuses",
    "maskformer": "transformers 5 keeps `backbone` beside `backbone_config`, which 4.46 refuses",
    **dict.fromkeys(
        ("altclip", "depth_anything", "pix2struct"), "4.46 leaves a nested default out, and it has changed"
    ),
}
_VARIED = ("theta", "rotary_emb_base", "rope_local_base_freq", "rotary_pct", "partial_rotary_factor", "num_experts")


def _varied(settings: dict[str, Any]) -> dict[str, Any]:
    def vary(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _varied(value)
        return type(value)(value / 2) if str(key).endswith(_VARIED) and type(value) in (int, float) else value

    return {key: vary(key, value) for key, value in settings.items()}


def _flat(config: dict[str, Any]) -> dict[str, Any]:
    nodes = configs.nodes(config)
    return {
        path + key: value
        for path, node in nodes
        for key, value in node.items()
        if not isinstance(value, dict) or key == "rope_scaling"
    }


def _save_old(folder: Path) -> dict[str, str]:
    """Returns the wrong defaults."""
    from transformers import CONFIG_MAPPING

    wrong = {}
    for kind in list(CONFIG_MAPPING.keys()):
        try:
            default = CONFIG_MAPPING[kind]()
            type(default).from_dict(_varied(default.to_dict())).save_pretrained(folder / "old" / kind)
        except Exception:  # it has no defaults, or needs another package
            continue
        saved = default.to_dict()
        for row in {row.old: row for row in reversed(configs.rows_for({"model_type": kind}))}.values():
            if row.default is not None and saved.get(row.old) not in (None, row.default):
                wrong[f"{kind}.{row.old}"] = f"defaults to {saved[row.old]}, not {row.default}"
    return wrong


def _save_new(folder: Path) -> dict[str, str]:
    from transformers import AutoConfig

    import compatfix

    compatfix.apply()
    for old in (folder / "old").iterdir():
        try:
            AutoConfig.from_pretrained(old).save_pretrained(folder / "new" / old.name)
        except Exception:  # this release has dropped it, or refuses these numbers
            continue
    return {}


def _compare(folder: Path) -> dict[str, str]:
    from transformers import CONFIG_MAPPING, AutoConfig

    wrong, checked = {}, 0
    for new in sorted(one for one in (folder / "new").iterdir() if (one / configs.FILE).is_file()):
        try:
            wanted = _flat(AutoConfig.from_pretrained(folder / "old" / new.name).to_dict())
        except Exception:  # it cannot read its own file
            continue
        checked += 1
        try:
            got = _flat(AutoConfig.from_pretrained(new).to_dict())
        except Exception as error:
            wrong[new.name] = f"{type(error).__name__}: {str(error)[:100]}"
            continue
        keys = [
            key for key in wanted if wanted[key] not in (None, got.get(key)) and key.rpartition(".")[2] not in _IDLE
        ]
        if keys:
            wrong[new.name] = "; ".join(
                f"{key} is {str(got.get(key))[:40]}, not {str(wanted[key])[:40]}" for key in keys[:3]
            )
    known = len(list(CONFIG_MAPPING.keys()))
    print(f"{checked - len(wrong)} of {checked} configs come back the same. The release has {known}.", file=sys.stderr)
    if checked < 0.8 * known:
        wrong["all"] = "too few could be saved on both releases"
    return wrong


def main(old: str = "4.57.6", new: str = RELEASES["transformers"][-1]) -> int:
    """Print what does not come back the same."""
    wrong = {}
    with tempfile.TemporaryDirectory() as folder:
        for step, release in ((_save_old, old), (_save_new, new), (_compare, old)):
            wrong |= running.on(release, __spec__.name, step, folder)
    for kind, problem in wrong.items():
        print(f"{kind}: {problem}" + (f" (known: {_KNOWN[kind]})" if kind in _KNOWN else ""))
    return int(not wrong.keys() <= _KNOWN.keys())


if __name__ == "__main__":
    running.serve([_save_old, _save_new, _compare], main)
