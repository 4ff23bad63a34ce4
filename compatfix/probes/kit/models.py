"""Upstream's own architectures, tiny, seeded and without dropout."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from compatfix.probes.kit.data import WORDS

LAYERS = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {**LAYERS, "vocab_size": WORDS, "num_key_value_heads": 2, "pad_token_id": 0}
IMAGE = {**LAYERS, "image_size": 8, "patch_size": 4}


def build(name: str, config: Any) -> Any:
    """A model of upstream's class of that name."""
    torch.manual_seed(0)
    return getattr(transformers, name)(config)


def llama(head: str = "ForCausalLM", **options: Any) -> Any:
    """A Llama."""
    return build(f"Llama{head}", transformers.LlamaConfig(**{**TEXT, "use_cache": False, "num_labels": 3, **options}))


def bert(head: str, **options: Any) -> Any:
    """A BERT."""
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "num_labels": 3}
    return build(f"Bert{head}", transformers.BertConfig(**LAYERS, vocab_size=WORDS, **{**still, **options}))


def gpt2() -> Any:
    """A causal model whose class name does not say so."""
    still = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": 1, "eos_token_id": 2}
    return build("GPT2LMHeadModel", transformers.GPT2Config(vocab_size=WORDS, n_embd=16, n_layer=1, n_head=2, **still))


def mixtral(**options: Any) -> Any:
    """A mixture of experts."""
    config = transformers.MixtralConfig(**{**TEXT, "num_local_experts": 4, "use_cache": False, **options})
    return build("MixtralForCausalLM", config)


def vit() -> Any:
    """An image classifier."""
    return build("ViTForImageClassification", transformers.ViTConfig(**IMAGE, num_labels=3))


def llava() -> Any:
    """A vision-language model."""
    parts = {"vision_config": transformers.CLIPVisionConfig(**IMAGE), "text_config": transformers.LlamaConfig(**TEXT)}
    return build("LlavaForConditionalGeneration", transformers.LlavaConfig(**parts, image_token_index=3))


def has_shared_losses() -> bool:
    """Whether this release has the `loss_function` property."""
    return hasattr(transformers.PreTrainedModel, "loss_function")


def own_model(name: str) -> Any:
    """A user's PreTrainedModel that calls upstream's loss, which upstream picks by the class's name."""

    class Own(transformers.PreTrainedModel):
        config_class = transformers.BertConfig

        def __init__(self, config: Any) -> None:
            super().__init__(config)
            self.table = torch.nn.Embedding(WORDS, WORDS)

        def forward(self, input_ids: Any, labels: Any, **loss_kwargs: Any) -> Any:
            logits = self.table(input_ids)
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=WORDS, config=self.config, **loss_kwargs)
            return {"loss": loss, "logits": logits}

    torch.manual_seed(0)
    return type(name, (Own,), {})(transformers.BertConfig(num_labels=WORDS))


class Plain(torch.nn.Embedding):
    """The smallest model that Trainer can train."""

    def __init__(self) -> None:
        super().__init__(WORDS, 2)

    def forward(self, input_ids: Any, labels: Any) -> Any:
        return {"loss": self.weight[input_ids].mean()}
