"""A tokenizer follows its files and its arguments, whatever its class."""

import json
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
import tokenizers
import transformers
from huggingface_hub import hf_hub_download
from hypothesis import given, settings, strategies
from tokenizers import decoders, normalizers, pre_tokenizers, processors, trainers

import compatfix
from compatfix.probes.kit import folders, models

pytestmark = pytest.mark.on(transformers=("5.0.0",))
SPECIAL = ["<pad>", "<unk>", "<s>", "</s>"]
CORPUS = ["The river's 12 bridges,\n\n1. Café  crème (ÉTÉ)", "你好 fathoms = 42; camelCase\t½"]
TEXTS = strategies.text(strategies.sampled_from(sorted(set("".join(CORPUS) + "ﬁ€"))), max_size=24)


def trained(kind):
    """Rules that no class has."""
    model, learner = {
        "bytes": (tokenizers.models.BPE(ignore_merges=True), trainers.BpeTrainer),
        "pieces": (tokenizers.models.WordPiece(unk_token="<unk>"), trainers.WordPieceTrainer),
        "unigram": (
            tokenizers.models.Unigram(),
            lambda **options: trainers.UnigramTrainer(unk_token="<unk>", **options),
        ),
    }[kind]
    core = tokenizers.Tokenizer(model)
    last = {"bytes": pre_tokenizers.ByteLevel(False), "pieces": pre_tokenizers.Whitespace()}.get(kind)
    core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), last or pre_tokenizers.Metaspace()])
    core.normalizer = normalizers.NFKD()
    core.decoder = {"bytes": decoders.ByteLevel(), "pieces": decoders.WordPiece()}.get(kind, decoders.Metaspace())
    core.train_from_iterator(CORPUS, learner(special_tokens=SPECIAL, show_progress=False))
    core.post_processor = processors.TemplateProcessing("</s> $A <s>", "</s> $A <s> $B:1", [("<s>", 2), ("</s>", 3)])
    core.save(f"{(folder := tempfile.mkdtemp())}/tokenizer.json")
    return core, folder


def classes():
    for name in sorted(name for name in dir(transformers) if name.endswith("Tokenizer")):
        with suppress(Exception):  # it needs another package
            cls = getattr(transformers, name)
            if issubclass(cls, transformers.TokenizersBackend) and "__init__" in vars(cls):
                yield cls


@pytest.mark.parametrize("kind", ["bytes", "pieces", "unigram"])
def test_every_class_gives_what_tokenizers_gives(kind):
    (core, folder), loaded = trained(kind), []
    compatfix.apply(strict=True)
    for cls in set(classes()):
        try:
            loaded.append(cls.from_pretrained(folder))
            loaded[-1].backend_tokenizer.no_padding()
        except compatfix.CompatfixError:
            raise
        except Exception:  # upstream cannot build this class from such a model
            continue
    assert len(loaded) > 20

    @settings(max_examples=40)
    @given(TEXTS)
    def check(text):
        wanted, wrong = core.encode(text, "a"), []
        for tokenizer in loaded:
            by_language = hasattr(tokenizer, "set_src_lang_special_tokens") or hasattr(tokenizer, "set_prefix_tokens")
            got = tokenizer.backend_tokenizer.encode(text, "a", add_special_tokens=not by_language)
            ids = core.encode(text, "a", add_special_tokens=False).ids if by_language else wanted.ids
            if got.ids != ids or tokenizer.backend_tokenizer.decoder.decode(wanted.tokens) != core.decoder.decode(
                wanted.tokens
            ):
                wrong.append(type(tokenizer).__name__)
        assert not wrong, wrong

    check()


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"])
def test_published_tokenizers_follow_their_files_also_after_saving(name, tmp_path):
    core = tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    texts = ["Steps:\n\n1. Break\n\n2. Cross", "depth =  42\n    7", "Fill <extra_id_0> in. Answer: "]
    wanted = [core.encode(text).ids for text in texts]
    assert transformers.AutoTokenizer.from_pretrained(name)(texts).input_ids != wanted
    compatfix.apply(strict=True)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(tmp_path)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)(texts).input_ids == wanted


@pytest.mark.parametrize(("kind", "name"), [("bytes", "GPT2"), ("pieces", "Bert"), ("unigram", "T5")])
def test_an_early_file_that_names_no_type_of_model_is_followed(kind, name):
    core, folder = trained(kind)
    saved = json.loads((file := Path(folder, "tokenizer.json")).read_bytes())
    del saved["model"]["type"]
    file.write_text(json.dumps(saved))
    compatfix.apply(strict=True)
    tokenizer = getattr(transformers, f"{name}Tokenizer").from_pretrained(folder)
    assert tokenizer(CORPUS).input_ids == [core.encode(text).ids for text in CORPUS]


def cased_bert(folder, **configured):
    core = tokenizers.Tokenizer(tokenizers.models.WordPiece({"[UNK]": 0, "river": 1, "River": 2}, unk_token="[UNK]"))
    core.normalizer, core.pre_tokenizer = normalizers.BertNormalizer(lowercase=False), pre_tokenizers.BertPreTokenizer()
    core.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(configured))
    return folder


def test_an_argument_and_then_the_config_win_over_the_file(tmp_path):
    def tokens(folder, **options):
        return transformers.BertTokenizer.from_pretrained(folder, **options).tokenize("River")

    compatfix.apply(strict=True)
    transformers.BertTokenizer.from_pretrained(cased_bert(tmp_path)).save_pretrained(tmp_path / "again")
    assert tokens(tmp_path) == tokens(tmp_path / "again") == ["River"]
    assert tokens(tmp_path, do_lower_case=True) == tokens(cased_bert(tmp_path, do_lower_case=True)) == ["river"]
    assert tokens(tmp_path, do_lower_case=False) == ["River"]
    folder = trained("bytes")[1]
    assert transformers.GPT2Tokenizer.from_pretrained(folder, add_prefix_space=True).tokenize("12")[0] == "Ġ"
    framed = transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True)
    assert framed.encode("") == [framed.bos_token_id]


def test_the_files_of_transformers_4_are_read_by_keyword():
    core, folder = folders.byte_level_tokenizer()
    vocabulary, merges = core.model.save(folder)
    compatfix.apply(strict=True)
    tokenizer = transformers.GPT2Tokenizer(vocab_file=Path(vocabulary), merges_file=merges)
    assert tokenizer.encode("hello world") == core.encode("hello world").ids
    with pytest.raises(OSError, match="no file absent.txt"):
        transformers.BertTokenizer(vocab_file="absent.txt")
    assert len(transformers.BertTokenizer()) == 5  # to be trained


@pytest.mark.parametrize("config", ["BertConfig", "GPT2Config", "T5Config", "Qwen2Config", "GemmaConfig"])
def test_a_folder_without_a_vocabulary_is_refused(config):
    folder = folders.saved(getattr(transformers, config)())
    transformers.AutoTokenizer.from_pretrained(folder)
    compatfix.apply()
    with pytest.raises(compatfix.NoVocabularyError, match="tokenizer.json"):
        transformers.AutoTokenizer.from_pretrained(folder)


def test_an_empty_tokenizer_that_was_saved_and_a_model_without_one_still_load():
    compatfix.apply(strict=True)
    assert len(transformers.BertTokenizer.from_pretrained(folders.saved(transformers.BertTokenizer()))) == 5
    assert transformers.AutoModel.from_pretrained(folders.saved(models.bert("Model")))


def test_a_processor_without_a_vocabulary_raises_only_for_text():
    folder = folders.saved(transformers.WhisperConfig())
    transformers.WhisperFeatureExtractor().save_pretrained(folder)
    compatfix.apply()
    processor = transformers.AutoProcessor.from_pretrained(folder)
    assert "input_features" in processor([0.0] * 400, sampling_rate=16000)
    with pytest.raises(compatfix.NoVocabularyError):
        processor(text="a word")
