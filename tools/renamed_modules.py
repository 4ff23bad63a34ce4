"""Derives the table of renamed modules from the newest release's conversion mapping: python -m tools.renamed_modules

`compatfix.files.formats.modules` describes the file.
"""

from __future__ import annotations

import re
from typing import Any

from compatfix.core.releases import RELEASES
from compatfix.files.formats import architectures, modules

from . import running, surface


def _pairs(rule: Any) -> list[list[str]]:
    """A pattern that ends in a word must not match the start of a longer one."""
    patterns = (
        re.sub(r"(?<=[a-zA-Z0-9])$", r"(?!\\w)", source.replace("*.", r".*\.")) for source in rule.source_patterns
    )
    return [[pattern, rule.target_patterns[0]] for pattern in patterns]


def _rules() -> dict[str, Any]:
    from transformers import conversion_mapping

    found = {}
    mapping = conversion_mapping._build_checkpoint_conversion_mapping()
    inner = [
        rule for rule in mapping["legacy"] if "language_model" in rule.target_patterns[0]
    ]  # upstream adds it to all
    for name, rules in mapping.items():
        plain = [rule for rule in rules if type(rule).__name__ in ("WeightRenaming", "PrefixChange")]
        operations = {rule: [type(step).__name__ for step in getattr(rule, "operations", ())] for rule in rules}
        stacked = [
            rule for rule in rules if operations[rule] in (["MergeModulelist"], ["MergeModulelist", "Concatenate"])
        ]
        moves_text = any("language_model" in rule.target_patterns[0] for rule in plain)
        found[name] = {
            "forward": [pair for rule in (*plain, *inner * moves_text) for pair in _pairs(rule)],
            "backward": [pair for rule in reversed(plain) for pair in _pairs(rule.reverse_transform())],
            "stacked": {rule.target_patterns[0]: rule.source_patterns for rule in stacked},
        }
    return found


def main() -> int:
    """Only of the architectures that transformers 4 has too."""
    classes = {entry.rpartition(":")[2] for entry in surface.of("transformers", architectures.LAST_OF_4)}
    found = running.on(RELEASES["transformers"][-1], __spec__.name, _rules)
    shared = {name: rules for name, rules in found.items() if name in classes or architectures.is_shared(name)}
    running.write(modules.FILE, {name: rules for name, rules in shared.items() if any(rules.values())})
    return 0


if __name__ == "__main__":
    running.serve([_rules], main)
