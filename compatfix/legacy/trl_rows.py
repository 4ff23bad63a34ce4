"""From texts to rows of tokens, as TRL made them up to 0.12."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import datasets

from compatfix.legacy import text_ends
from compatfix.legacy.restored.text import ConstantLengthDataset

Row = dict[str, Any]
_ANSWERS = ("chosen", "rejected")


@dataclass
class Texts:
    """SFT's preparation. The names after `formatting` are those of its keywords and its `dataset_kwargs`."""

    TUNING: ClassVar = ("dataset_num_proc", "dataset_batch_size", "num_of_sequences", "chars_per_token")

    tokenizer: Any
    length: int
    column: str
    formatting: Callable[[Any], Any] | None
    dataset_num_proc: int | None = None
    dataset_batch_size: int = 1000
    num_of_sequences: int = 1024
    chars_per_token: float = 3.6
    add_special_tokens: bool = True
    append_concat_token: bool = True
    skip_prepare_dataset: bool = False
    keep_columns: bool = False

    def prepare(self, data: Any, packing: bool) -> Any:
        """The rows of a data set. One of torch's, or one that has tokens already, is taken as it is."""
        if self.skip_prepare_dataset or not isinstance(data, (datasets.Dataset, datasets.IterableDataset)):
            return data
        columns = data.column_names or list(next(iter(data)))
        if "input_ids" in columns:
            return data
        if packing:
            return self._packed(data)
        workers = {"num_proc": self.dataset_num_proc} if isinstance(data, datasets.Dataset) else {}
        dropped = None if self.keep_columns else columns
        return data.map(
            self._encode, batched=True, batch_size=self.dataset_batch_size, remove_columns=dropped, **workers
        )

    def _text(self, row: Row) -> Any:
        if self.formatting:
            return self.formatting(row)
        if self.column in row:
            return row[self.column]
        turns = row.get("messages") or row.get("conversations")
        if turns is None and {"prompt", "completion"} <= set(row):
            turns = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]
        if turns is None:
            raise ValueError(f"The dataset has no column {self.column!r}. Set dataset_text_field or formatting_func.")
        return self.tokenizer.apply_chat_template(turns, tokenize=False)

    def _texts(self, batch: Row) -> list[str]:
        try:
            texts = self.formatting(batch) if self.formatting else None
        except (TypeError, AttributeError):  # written for one example, as from 0.15; a real bug comes up again below
            texts = None
        if isinstance(texts, list):
            return texts
        return [self._text(dict(zip(batch, values))) for values in zip(*(batch[name] for name in batch))]

    def _encode(self, batch: Row) -> Row:
        options = {"add_special_tokens": self.add_special_tokens, "truncation": True, "max_length": self.length}
        encoded = self.tokenizer(self._texts(batch), return_attention_mask=True, **options)
        rows = {name: encoded[name] for name in ("input_ids", "attention_mask")}
        ending = self.add_special_tokens and self.append_concat_token
        return text_ends.ended(rows, self.tokenizer, self.length) if ending else rows

    def _packed(self, data: Any) -> Any:
        names = ("num_of_sequences", "chars_per_token", "add_special_tokens", "append_concat_token")
        options = {name: getattr(self, name) for name in names}
        rows = ConstantLengthDataset(
            self.tokenizer, data, formatting_func=self._text, seq_length=self.length, **options
        )
        if isinstance(data, datasets.IterableDataset):
            return rows
        return datasets.Dataset.from_generator(_generate, gen_kwargs={"rows": rows})


def _generate(rows: ConstantLengthDataset) -> Any:
    yield from rows
    if not rows.current_size:
        raise ValueError(f"The dataset is too small to fill one packed sequence of {rows.seq_length} tokens.")


class Limits(NamedTuple):
    """How a preference row that is too long is cut: first its prompt, then its answers."""

    row: int
    prompt: int
    mode: str

    def cut(self, prompt: list[int], answers: list[list[int]]) -> tuple[list[int], list[list[int]]]:
        """The prompt and the answers, within the limits."""
        if self.mode not in ("keep_start", "keep_end"):
            raise ValueError(f'truncation_mode must be "keep_start" or "keep_end", not {self.mode!r}')
        longest = max(map(len, answers))
        if len(prompt) + longest > self.row:
            prompt = prompt[: self.prompt] if self.mode == "keep_start" else prompt[-self.prompt :]
        if len(prompt) + longest > self.row:
            answers = [answer[: self.row - self.prompt] for answer in answers]
        return prompt, answers

    def cut_labelled(self, row: Row) -> Row:
        """The same for a row of ORPO or CPO, where each answer follows its prompt, whose labels are masked."""
        starts = [row[f"{name}_labels"].count(-100) for name in _ANSWERS]
        answers = [row[f"{name}_input_ids"][start:] for name, start in zip(_ANSWERS, starts)]
        done = {}
        for place, (name, start) in enumerate(zip(_ANSWERS, starts)):
            prompt, cut = self.cut(row[f"{name}_input_ids"][:start], answers)
            done[f"{name}_input_ids"] = prompt + cut[place]
            done[f"{name}_attention_mask"] = [1] * len(prompt + cut[place])
            done[f"{name}_labels"] = [-100] * len(prompt) + cut[place]
        return done


def encode_pair(tokenizer: Any, limits: Limits, always_add: bool, suffix: str, row: Row) -> Row:
    """One row for DPO. Up to 0.8, BOS and EOS were added even to a text that had them: that is `always_add`."""
    if not all(isinstance(row.get(name), str) for name in ("prompt", *_ANSWERS)):
        raise ValueError("With these arguments, DPOTrainer needs the text columns prompt, chosen and rejected.")
    texts = [row["prompt"], *(row["prompt"] + row[name] for name in _ANSWERS)]
    alone, *joined = tokenizer(texts, add_special_tokens=False)["input_ids"]
    # Where the prompt's last token merges with the answer's first, it counts as the answer's.
    start = len(alone) - any(ids[: len(alone)] != alone for ids in joined)
    prompt, answers = joined[0][:start], [ids[start:] for ids in joined]
    bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
    if bos is not None and (always_add or prompt[:1] != [bos]):
        prompt = [bos, *prompt]
    prompt, answers = limits.cut(prompt, [[*ids, eos] if always_add or ids[-1:] != [eos] else ids for ids in answers])
    return {f"{name}{suffix}": ids for name, ids in zip(("prompt", *_ANSWERS), (prompt, *answers))}


def cut_parts(prompt: int | None, completion: int | None, row: Row) -> Row:
    """DPO's limits from 0.12 to 0.28, which held for every row."""
    answers = {f"{name}_ids": row[f"{name}_ids"][:completion] for name in _ANSWERS}
    return {"prompt_ids": row["prompt_ids"][-prompt:] if prompt else row["prompt_ids"], **answers}


def rename_scored(row: Row) -> Row:
    """A reward model's row under today's names, without the padding that it may have come with."""
    masked = {name: zip(row[f"input_ids_{name}"], row[f"attention_mask_{name}"]) for name in _ANSWERS}
    return {f"{name}_input_ids": [int(token) for token, seen in pairs if seen] for name, pairs in masked.items()}
