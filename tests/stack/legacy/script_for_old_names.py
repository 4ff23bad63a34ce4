"""Calls of transformers' and accelerate's removed names. Run as a program on 4.40.2, it writes the file beside it."""

import json
import tempfile
from pathlib import Path

import accelerate
import tokenizers
import torch
import transformers

from compatfix.probes.kit import models


def tokenizer():
    words = {word: number for number, word in enumerate(["<pad>", "<s>", "</s>", *"abcdefgh"])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="h"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> $B </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>")


def optimizer():
    found = []
    for options in ({}, {"weight_decay": 0.3, "correct_bias": False, "betas": (0.5, 0.7)}):
        weight = torch.nn.Parameter(torch.tensor([1.0, -2.0, 1e-5], dtype=torch.float64))
        adamw = transformers.AdamW([weight], lr=0.1, **options)
        for _ in range(5):
            weight.grad = weight.detach() ** 3
            adamw.step()
        found.append([round(value, 10) for value in weight.tolist()])
    return found


def encodings():
    made = tokenizer()
    with made.as_target_tokenizer():
        target = made("a b")
    found = [
        target,
        made.encode_plus("a b", "c"),
        made.encode_plus("a", max_length=5, pad_to_max_length=True),
        made.encode_plus("a b c d e", None, True, max_length=4, pad_to_max_length=True),
        made.encode_plus(["a", "b"], is_split_into_words=True),
        made.batch_encode_plus(["a b", "c"], padding=True),
        made.batch_encode_plus([("a", "b"), ("c", "d e")]),
        made.batch_encode_plus([["a", "b"], ["c"]], is_split_into_words=True),
    ]
    return [one["input_ids"] for one in found]


def text_files():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "text")
        path.write_text("a b c d\n\n e f\ng")
        lines = transformers.LineByLineTextDataset(tokenizer(), str(path), 5)
        plain = tokenizer()
        plain.backend_tokenizer.post_processor = tokenizers.processors.ByteLevel()
        blocks = transformers.TextDataset(plain, str(path), 3)
    return [[row["input_ids"].tolist() for row in lines], [row.tolist() for row in blocks]]


def helpers():
    from transformers.deepspeed import is_deepspeed_zero3_enabled
    from transformers.modeling_utils import dtype_byte_size, find_pruneable_heads_and_indices, get_parameter_dtype
    from transformers.trainer import ALL_LAYERNORM_LAYERS

    heads, index = find_pruneable_heads_and_indices([0, 2, 3], 4, 2, {0})
    return [
        [dtype_byte_size(dtype) for dtype in (torch.bool, torch.bfloat16, torch.int64)],
        [sorted(heads), index.tolist()],
        str(get_parameter_dtype(models.llama().half())),
        [
            is_deepspeed_zero3_enabled(),
            transformers.is_torch_tpu_available(),
            torch.nn.LayerNorm in ALL_LAYERNORM_LAYERS,
        ],
        [accelerate.DistributedType.TPU == "XLA", accelerate.Accelerator(cpu=True).use_fp16],
    ]


CASES = {case.__name__: case for case in (optimizer, encodings, text_files, helpers)}

if __name__ == "__main__":
    Path(__file__).with_suffix(".json").write_text(json.dumps({name: case() for name, case in CASES.items()}) + "\n")
