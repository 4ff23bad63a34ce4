"""What decides the tokens of one `generate`: its effective settings, and the choices that rounding could tip."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from compatfix.core.protocols import Tensor

# Each with the value that turns it off, which some releases spell None.
_ALWAYS = {
    **{"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "max_new_tokens": None, "min_new_tokens": 0},
    **{"repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "penalty_alpha": None, "stop_strings": None},
    **dict.fromkeys(("eos_token_id", "pad_token_id", "forced_bos_token_id", "forced_eos_token_id", "bad_words_ids")),
}
_IN_SAMPLING = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": None, "typical_p": 1.0}
_IN_BEAM_SEARCH = {"length_penalty": 1.0, "early_stopping": False}
_STEPS, _SEQUENCES, _TIES = 512, 32, 256  # that are followed, and kept
_WIDEST = 0.05  # gap between two scores, as a part of their size, that any precision could call a tie


class Generation:
    """`config` becomes the one that upstream has merged from the model's, the call's and its own defaults."""

    def __init__(self, model: Any, options: Mapping[str, Any]) -> None:
        self.config, self._options = options.get("generation_config") or model.generation_config, options
        self.start: int | None = None  # the column of the first new token
        self._best: list[tuple[int, Any]] = []

    def merged(self, config: object) -> None:
        """Upstream has made the config that it will use."""
        self.config, self._options = config, {}

    def scored(self, so_far: Tensor, scores: Tensor) -> None:
        """The scores of the next token are final. They are read only after the last step."""
        self.start = so_far.shape[-1] if self.start is None else self.start
        if len(self._best) < _STEPS and scores.ndim == 2 and scores.shape[1] > 1:
            self._best.append((so_far.shape[-1] - self.start, scores[:_SEQUENCES].detach().topk(2)))

    def settings(self) -> dict[str, Any]:
        """Only those that the way of decoding reads."""
        found = self._read(_ALWAYS)
        found |= self._read({"max_length": None, "min_length": 0}) if found["max_new_tokens"] is None else {}
        found |= self._read(_IN_SAMPLING) if found["do_sample"] else {}
        return found | (self._read(_IN_BEAM_SEARCH) if found["num_beams"] != 1 else {})

    def _read(self, off: Mapping[str, Any]) -> dict[str, Any]:
        given = {name: self._options.get(name, getattr(self.config, name, None)) for name in off}
        return {name: off[name] if value is None else _plain(value) for name, value in given.items()}

    def ties(self) -> dict[str, list[float]]:
        """For greedy search, by "sequence position": the second best token, and how far behind it was."""
        settings, found = self.settings(), {}
        for position, (scores, tokens) in (
            self._best if not settings["do_sample"] and settings["num_beams"] == 1 else ()
        ):
            for sequence, ((best, second), (_, token)) in enumerate(zip(scores.tolist(), tokens.tolist())):
                if (gap := (best - second) / max(abs(best), 1)) <= _WIDEST:
                    found[f"{sequence} {position}"] = [token, float(f"{gap:.3g}")]
        return dict(sorted(found.items(), key=lambda tie: tie[1][1])[:_TIES])


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, (list, tuple)):
        return _plain(value[0]) if len(value) == 1 and isinstance(value[0], int) else list(map(_plain, value[:8]))
    return value if isinstance(value, (int, float)) else str(value)[:40]
