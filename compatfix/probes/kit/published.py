"""A decoder and a tokenizer as they were written in 2023, to be published beside their weights."""

from __future__ import annotations

from typing import Any

import torch
import transformers
from transformers.modeling_outputs import CausalLMOutputWithPast

PROMPTS = torch.tensor([[0, 0, 5, 9], [7, 11, 3, 4]])


class OldConfig(transformers.PretrainedConfig):
    model_type = "old-decoder"

    def __init__(self, vocab_size: int = 16, width: int = 8, rope_scaling: Any = None, **kwargs: Any) -> None:
        self.vocab_size, self.width, self.rope_scaling = vocab_size, width, rope_scaling
        super().__init__(**kwargs)


class OldDecoder(transformers.PreTrainedModel):
    """One attention layer with learned positions. Its cache is a tuple, and it has no GenerationMixin."""

    config_class = OldConfig

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.words, self.places = (torch.nn.Embedding(size, config.width) for size in (config.vocab_size, 32))
        self.attention = torch.nn.Linear(config.width, 3 * config.width)
        self.head = torch.nn.Linear(config.width, config.vocab_size)

    def forward(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        position_ids: Any = None,
        past_key_values: Any = None,
        return_dict: Any = None,
        output_attentions: Any = None,
        output_hidden_states: Any = None,
    ) -> Any:
        hidden = self.words(input_ids) + self.places(position_ids)
        queries, keys, values = (3 * self.attention(hidden)[:, None]).chunk(3, dim=-1)
        if past_key_values is not None:
            keys, values = (torch.cat(pair, dim=2) for pair in zip(past_key_values[0], (keys, values)))
        causal = torch.ones(keys.shape[2], keys.shape[2]).tril()[-queries.shape[2] :]
        scores = queries @ keys.transpose(2, 3) - 1e9 * (1 - causal * attention_mask[:, None, None])
        logits = self.head((scores.softmax(-1) @ values)[:, 0] + hidden)
        return CausalLMOutputWithPast(logits=logits, past_key_values=((keys, values),))

    def prepare_inputs_for_generation(
        self, input_ids: Any, past_key_values: Any = None, attention_mask: Any = None, **kwargs: Any
    ) -> dict[str, Any]:
        positions = kwargs.get("position_ids")
        if positions is None:
            positions = (attention_mask.cumsum(-1) - 1).clamp(min=0)[:, -1 if past_key_values else 0 :]
        inputs = {"input_ids": input_ids if past_key_values is None else input_ids[:, -1:], "position_ids": positions}
        return {**inputs, "attention_mask": attention_mask, "past_key_values": past_key_values}

    @staticmethod
    def _reorder_cache(past_key_values: Any, beam_idx: Any) -> Any:
        return tuple(tuple(tensor[beam_idx] for tensor in layer) for layer in past_key_values)


class SpelledOut(transformers.LlamaForCausalLM):
    """A subclass whose `forward` lists the parameters of 4.37, as LLaVA's does."""

    def forward(
        self,
        input_ids: Any = None,
        attention_mask: Any = None,
        position_ids: Any = None,
        past_key_values: Any = None,
        inputs_embeds: Any = None,
        use_cache: Any = None,
        output_attentions: Any = None,
        output_hidden_states: Any = None,
        return_dict: Any = None,
    ) -> Any:
        inputs = {"attention_mask": attention_mask, "position_ids": position_ids, "inputs_embeds": inputs_embeds}
        return super().forward(input_ids, past_key_values=past_key_values, use_cache=use_cache, **inputs)


def generated(model: Any, prompts: Any = PROMPTS, **options: Any) -> list[list[int]]:
    """Six new tokens for each prompt, in which 0 is padding."""
    options = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 0, "use_cache": True, **options}
    torch.manual_seed(0)
    return list(model.eval().generate(input_ids=prompts, attention_mask=prompts.ne(0).long(), **options).tolist())


def without_cache(model: Any, prompts: Any = PROMPTS) -> list[list[int]]:
    """The same as greedy search, from whole sequences and without `generate`."""
    mask = prompts.ne(0).long()
    for _ in range(6):
        logits = model.eval()(prompts, attention_mask=mask, position_ids=(mask.cumsum(-1) - 1).clamp(min=0)).logits
        prompts, mask = torch.cat([prompts, logits[:, -1:].argmax(-1)], 1), torch.cat([mask, mask[:, -1:]], 1)
    return list(prompts.tolist())


class OldTokenizer(transformers.PreTrainedTokenizer):
    """Letters. It loads its vocabulary after it has called the base class, and its `_pad` has no `padding_side`."""

    def __init__(self, pad_token: str = "_", add_bos_token: bool = True, **kwargs: Any) -> None:
        super().__init__(pad_token=pad_token, add_bos_token=add_bos_token, **kwargs)
        self.letters, self.add_bos_token = "_^abc ", add_bos_token

    @property
    def vocab_size(self) -> int:
        return len(self.letters)

    def get_vocab(self) -> dict[str, int]:
        return {**{letter: index for index, letter in enumerate(self.letters)}, **self.added_tokens_encoder}

    def _tokenize(self, text: str) -> list[str]:
        return list(text)

    def _convert_token_to_id(self, token: str) -> int:
        return self.letters.index(token)

    def _convert_id_to_token(self, index: int) -> str:
        return self.letters[index]

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        return "".join(tokens)

    def build_inputs_with_special_tokens(self, token_ids_0: list[int], token_ids_1: Any = None) -> list[int]:
        return [1] * self.add_bos_token + token_ids_0 + (token_ids_1 or [])

    def save_vocabulary(self, save_directory: str, filename_prefix: str | None = None) -> tuple[str, ...]:
        return ()

    def _pad(
        self,
        encoded_inputs: Any,
        max_length: Any = None,
        padding_strategy: Any = None,
        pad_to_multiple_of: Any = None,
        return_attention_mask: Any = None,
    ) -> Any:
        return super()._pad(encoded_inputs, max_length, padding_strategy, return_attention_mask=return_attention_mask)
