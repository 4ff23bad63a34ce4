"""Small models, tokenizers and a processor to save on one release and load on another, and what each answers."""

import json
import sys
from pathlib import Path

import torch
import transformers
from tokenizers.processors import TemplateProcessing

import compatfix
from compatfix.probes.kit import folders, models

TEXT = torch.arange(3, 23)[None]
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
T5_PIECES = ["<pad>", "</s>", "<unk>", "▁", *"helowrd"]
TEMPLATE = "{% for one in messages %}> {{ one.content }}{% endfor %}"


def loud(model):
    for weight in model.parameters():
        weight.data += torch.randn_like(weight) * 0.3
    return model


def own_head(model):
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    return model


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "vocab_size": 32}
    return own_head(
        models.build("T5ForConditionalGeneration", transformers.T5Config(**sizes, tie_word_embeddings=False))
    )


def tokenizer(cls, **options):
    made = cls.from_pretrained(
        folders.byte_level_tokenizer()[1], bos_token="<s>", eos_token="</s>", unk_token="<unk>", **options
    )
    made.add_special_tokens({"additional_special_tokens": ["<tool>"]})
    made.chat_template = TEMPLATE
    return made


def llama_tokenizer(**options):
    pieces = ["<unk>", "<s>", "</s>", "▁", *"helowrd", "▁h"]
    return transformers.LlamaTokenizer(vocab={one: at for at, one in enumerate(pieces)}, merges=[("▁", "h")], **options)


def t5_tokenizer(**options):
    return transformers.T5Tokenizer(vocab=[(one, -1.0) for one in T5_PIECES], extra_ids=0, **options)


def only_for_the_reader():
    """No file gives these to unpatched transformers 4 and keeps their class on 5."""
    own_pair = llama_tokenizer()
    own_pair.backend_tokenizer.post_processor = TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> $B:1 </s>:1", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return {"tokenizer-no-prefix": llama_tokenizer(add_prefix_space=False), "tokenizer-own-pair": own_pair}


def made():
    neox = {**models.LAYERS, "vocab_size": 32, "rotary_pct": 0.5, "rotary_emb_base": 50}
    phi = {"type": "longrope", "short_factor": [2.0] * 4, "long_factor": [4.0] * 4}
    return {
        "model-llama3": loud(
            models.llama(rope_theta=50.0, rope_scaling={**LLAMA3, "original_max_position_embeddings": 8})
        ),
        "model-neox": loud(models.build("GPTNeoXForCausalLM", transformers.GPTNeoXConfig(**neox))),
        "model-phi3": loud(
            models.build("Phi3ForCausalLM", transformers.Phi3Config(**models.TEXT, eos_token_id=2, rope_scaling=phi))
        ),
        "model-own-head": own_head(models.llama(tie_word_embeddings=True)),
        "model-t5": t5(),
        "tokenizer-gpt2": tokenizer(transformers.GPT2Tokenizer),
        "tokenizer-plain": tokenizer(transformers.PreTrainedTokenizerFast),
        "tokenizer-llama": llama_tokenizer(add_prefix_space=True, add_eos_token=True),
        "tokenizer-t5": t5_tokenizer(add_prefix_space=False),
        "slow-gpt2": tokenizer(transformers.GPT2Tokenizer),
        "processor-whisper": transformers.WhisperProcessor(
            transformers.WhisperFeatureExtractor(feature_size=8), tokenizer(transformers.WhisperTokenizer)
        ),
    }


def load(folder):
    if folder.name.startswith("model"):
        auto = transformers.AutoModelForSeq2SeqLM if "t5" in folder.name else transformers.AutoModelForCausalLM
        return auto.from_pretrained(folder)
    if folder.name.startswith("processor"):
        return transformers.AutoProcessor.from_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder, use_fast=not folder.name.startswith("slow"))


def answer(thing):
    if isinstance(thing, torch.nn.Module):
        more = {"decoder_input_ids": TEXT} if thing.config.is_encoder_decoder else {}
        return thing.eval()(input_ids=TEXT, **more).logits.flatten().tolist()
    if hasattr(thing, "feature_extractor"):
        return {"features": thing.feature_extractor.feature_size, "words": thing.tokenizer.tokenize("hello <tool>")}
    chat = thing.chat_template and thing.apply_chat_template([{"role": "user", "content": "hello"}], tokenize=False)
    more = {"pair": thing("he", "lo")["input_ids"], "side": thing.padding_side}
    return {**thing("hello world"), **more, "special": sorted(set(thing.all_special_ids)), "chat": chat}


def write(parent, make=made):
    things = make()
    for name, thing in things.items():
        thing.save_pretrained(parent / name)
    return {name: answer(thing) for name, thing in things.items()}


def read(parent):
    answers = {}
    for folder in parent.iterdir():
        try:
            answers[folder.name] = answer(load(folder))
        except Exception as error:
            answers[folder.name] = repr(error)
    return answers


def differing(wanted, got):
    def same(one, other):
        numbers = isinstance(one, list) and isinstance(other, list)
        return torch.allclose(torch.tensor(one), torch.tensor(other), atol=1e-3) if numbers else one == other

    return [(name, str(got[name])[:300]) for name in wanted if not same(wanted[name], got[name])]


def main():
    """Read the folders that are named. From the one with a "+", compatfix is applied."""
    results = []
    for name in sys.argv[2:]:
        if name.startswith("+"):
            compatfix.apply(strict=True)
        results.append(read(Path(sys.argv[1], name.lstrip("+"))))
    print(json.dumps(results))
