"""Models that some releases compute wrongly from the right files. No spelling can change that."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import NamedTuple

from compatfix.core.versions import Span, Unpinned
from compatfix.files.formats import configs
from compatfix.files.formats.json_files import Json
from compatfix.files.formats.renamed import ROPE


class Difference(NamedTuple):
    """The releases in `wrong` have the bug, for a config of which `holds` is true."""

    wrong: Span
    holds: Callable[[Json], bool]
    problem: str
    fix_id: str = ""


def _yarn(config: Json) -> tuple[object, object, object] | None:
    """The factor, the original length and the present one."""
    scaling = config.get("rope_scaling") or config.get(ROPE)
    if not isinstance(scaling, dict) or scaling.get("rope_type", scaling.get("type")) != "yarn":
        return None
    length = config.get("max_position_embeddings")
    return scaling.get("factor"), scaling.get("original_max_position_embeddings") or length, length


def _has_other_original_length(config: Json) -> bool:
    return (yarn := _yarn(config)) is not None and yarn[1] != yarn[2]


def _has_other_factor(config: Json) -> bool:
    scaling, yarn = config.get("rope_scaling") or config.get(ROPE), _yarn(config)
    if yarn is None or not all(isinstance(one, (int, float)) for one in yarn):
        return False
    return "original_max_position_embeddings" in scaling and yarn[0] * yarn[1] != yarn[2]  # type: ignore[operator]


def _has_two_bases(config: Json) -> bool:
    bases = config.get("local_rope_theta"), config.get("global_rope_theta")
    return config.get("model_type") == "modernbert-decoder" and bases[0] != bases[1]


DIFFERENCES = (
    Difference(
        Span(fixed="4.51.0"), _has_other_original_length, "YaRN ignores original_max_position_embeddings", "yarn-length"
    ),
    Difference(
        Span("4.51.0", "4.56.0"),
        _has_other_factor,
        "YaRN ignores its factor, and takes max_position_embeddings over original_max_position_embeddings for it",
        "yarn-length",
    ),
    Difference(Span("4.54.0", "5.0.0"), _has_two_bases, "ModernBERT's decoder ignores local_rope_theta"),
    Difference(
        Span("4.54.0", "5.18.0"),
        lambda config: config.get("model_type") == "doge",
        'Doge attends to later tokens in a batch without padding, unless it has attn_implementation="eager"',
    ),
)


def on(config: Json, release: str | Unpinned, fixed: Container[str] = ()) -> list[str]:
    """A sentence for each of those bugs that this config may meet on a release. Remote code computes for itself."""
    nodes = [] if "auto_map" in config else [node for _, node in configs.nodes(config)]
    found = (
        difference
        for difference in DIFFERENCES
        if difference.wrong.covers(release) is not False and any(map(difference.holds, nodes))
    )
    return [
        f"On {difference.wrong.describe('transformers')}, {difference.problem}. Use {difference.wrong.fixed} or later"
        + (", or call compatfix.apply()." if difference.fix_id else ".")
        for difference in found
        if difference.fix_id not in fixed
    ]
