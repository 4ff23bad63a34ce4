"""Calls that transformers 5 refuses or ignores. Run as a script on 4.57.6, it writes their results beside itself."""

import json
import zlib
from collections import UserList
from pathlib import Path

import torch
import transformers
from transformers import pipeline

T5, SQUAD = "google-t5/t5-small", "distilbert/distilbert-base-cased-distilled-squad"
RIVER = "The river froze in January, and the ferry stayed in Lübeck until the ice broke in March. "
LONG = "Nothing happened on that day, or on the next. " * 30 + RIVER + "Then it rained for a week. " * 30


def filled(model):
    """The same weights on every release, whatever it calls them."""
    for weight in model.parameters():
        generator = torch.Generator().manual_seed(weight.numel())
        weight.data = torch.randn(weight.shape, generator=generator) / 2
    return model.eval()


def summaries():
    summarize = pipeline("summarization", model=T5)
    short = {"min_length": 4, "max_length": 16, "max_new_tokens": None}
    ids = summarize(RIVER, return_tensors=True, **short)[0]["summary_token_ids"].tolist()
    return summarize(RIVER * 3, **short), summarize([RIVER, LONG * 2], batch_size=2, truncation=True, **short), ids


def translations():
    translate = pipeline("translation_en_to_de", model=T5)
    return translate("The river is cold."), list(translate(text for text in ("Good night.", "It rains.")))


def texts():
    model, tokenizer = (
        transformers.AutoModelWithLMHead.from_pretrained(T5),
        transformers.AutoTokenizer.from_pretrained(T5),
    )
    write = transformers.Text2TextGenerationPipeline(model=model, tokenizer=tokenizer)
    tasks = ["translate English to French: It rains.", "translate English to German: We wait for the ferry."]
    return write(tasks, num_beams=4, num_return_sequences=2, batch_size=2), write(
        tasks[0], num_beams=1, max_new_tokens=3
    )


def answers():
    ask = pipeline("question-answering", model=SQUAD)
    return (
        ask(question="Where did the ferry stay?", context=RIVER, top_k=3),
        ask(question=["When did the ice break?", "What froze?"], context=LONG, batch_size=3, max_seq_len=128),
        ask({"question": "Who sang?", "context": RIVER}, handle_impossible_answer=True, align_to_words=False),
    )


def captions():
    from PIL import Image

    layers = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    tokenizer = transformers.AutoTokenizer.from_pretrained(SQUAD)
    vision = {**layers, "image_size": 8, "patch_size": 4}
    config = transformers.GitConfig(vision_config=vision, vocab_size=len(tokenizer), **layers)
    parts = {"tokenizer": tokenizer, "image_processor": transformers.ViTImageProcessor(do_resize=False)}
    describe = pipeline("image-to-text", model=filled(transformers.GitForCausalLM(config)), **parts)
    pictures = [Image.new("RGB", (8, 8), colour) for colour in ("red", "blue")]
    return describe(pictures, max_new_tokens=3), describe(pictures[0], prompt="a river", max_new_tokens=3)


def scores():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    classify = pipeline("text-classification", model=name, return_all_scores=True, framework="pt")
    return classify("A fine day."), classify(["A fine day.", "A dull one."]), classify("Fine.", return_all_scores=False)


def framing():
    found = []
    for name in (SQUAD, T5, "FacebookAI/roberta-base"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, use_fast=name == T5 or "roberta" in name)
        first, second = [100, 101, 102, 103], [200, 201]
        cut = {
            "max_length": 8,
            "truncation": True,
            "padding": "max_length",
            "return_special_tokens_mask": name == SQUAD,
        }
        found += [tokenizer.build_inputs_with_special_tokens(*ids) for ids in ([first], [first, second])]
        found += [dict(tokenizer.prepare_for_model(first, second, return_token_type_ids=name == SQUAD, **cut))]
    return found


def tokens():
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<a>"]}, replace_additional_special_tokens=False)
    batch = tokenizer.prepare_seq2seq_batch(["It rains.", "No."], ["Es regnet.", "Nein."], max_target_length=3)
    column = UserList(["a", "b"]) if transformers.__version__ > "5" else ["a", "b"]
    return len(tokenizer.additional_special_tokens), dict(batch), dict(tokenizer(column))


def maps_and_caches():
    layers = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    implementation = {} if transformers.__version__ > "5" else {"attn_implementation": "eager"}
    config = transformers.LlamaConfig(vocab_size=9, num_key_value_heads=1, rope_theta=50.0, **layers, **implementation)
    model, ids = filled(transformers.LlamaForCausalLM(config)), torch.tensor([[0, 4, 5], [6, 7, 8]])
    output = model(ids, attention_mask=ids > 0, output_attentions=True)
    output.past_key_values.crop(2)
    return output.attentions[0][:, :, 1:].tolist(), config.rope_theta, output.past_key_values.get_seq_length()


def squad_features():
    from transformers.data.processors.squad import (
        SquadExample,
        squad_convert_example_to_features,
        squad_convert_example_to_features_init,
    )

    context, found = (
        " In the cold winter\tof (1895-1896) the unmistakable ice came, and the river stood still for weeks.",
        [],
    )
    for name in (SQUAD, "FacebookAI/roberta-base"):
        squad_convert_example_to_features_init(transformers.AutoTokenizer.from_pretrained(name, use_fast=False))
        for answer, is_training, stride in (("1895", True, 9), ("river stood", True, 9), ("ice", False, 20)):
            example = SquadExample("0", "When did it come?", context, answer, context.index(answer), None)
            features = squad_convert_example_to_features(example, 24, stride, 4, "max_length", is_training)
            found.append(zlib.crc32(repr([sorted(vars(window).items()) for window in features]).encode()))
    return found


CASES = (summaries, translations, texts, answers, captions, scores, framing, tokens, maps_and_caches, squad_features)

if __name__ == "__main__":
    Path(__file__).with_suffix(".json").write_text(json.dumps({case.__name__: case() for case in CASES}) + "\n")
