"""A save with compatfix reads as upstream's own does, and so do the folders that 1.4.0 wrote."""

import json
from pathlib import Path

import pytest
import transformers

import compatfix
import compatfix.cli
from compatfix.files.formats import configs, renamed
from compatfix.probes.kit import folders

from . import cargo
from .test_portable import edited, sentencepiece_model

pytestmark = pytest.mark.on(transformers=("5.27.1",))
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


def reloaded(folder):
    return transformers.AutoConfig.from_pretrained(folder).to_json_string()


def every_config():
    for model_type in {*transformers.CONFIG_MAPPING.keys()} - {"edgetam", "edgetam_vision_model"}:
        try:
            config = transformers.CONFIG_MAPPING[model_type]()
            rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
            rope.get("full_attention", rope).update(YARN if rope else {})
            yield config, reloaded(folders.saved(config))
        except Exception:  # it has no defaults, or takes no YaRN
            continue


def test_every_architecture_reads_the_same_without_compatfix(said):
    stock = list(every_config())
    compatfix.apply(strict=True)
    written = [folders.saved(config) for config, _ in stock]
    compatfix.revert()
    assert len(stock) > 500 and not said("saved without")
    assert [config.model_type for (config, wanted), folder in zip(stock, written) if reloaded(folder) != wanted] == []
    for folder in written:
        json.loads(Path(folder, "config.json").read_text(), parse_constant=pytest.fail)


def test_a_translation_that_this_release_would_misread_is_not_written(said, monkeypatch):
    config = transformers.LlamaConfig()
    stock = Path(folders.saved(config), "config.json").read_bytes()
    compatfix.apply()
    wrong = renamed.Renamed(("hidden_size",), "vocab_size")
    monkeypatch.setattr(renamed, "CONFIG", (*renamed.CONFIG, wrong))
    assert Path(folders.saved(config), "config.json").read_bytes() == stock
    assert len(said("would read another vocab_size")) == 1


def as_1_4_0_saved(config):
    """It wrote what the reader translates."""
    file = Path(folders.saved(config), "config.json")
    configs.translate(folder := configs.Folder.of(configs.FILE, json.loads(file.read_text())))
    file.write_text(json.dumps(folder.json(configs.FILE)))
    return str(file.parent)


@pytest.mark.parametrize("how", ["apply", "repair"])
@pytest.mark.parametrize("model_type", ["gemma4", "lfm3", "qwen2_5_vl"])
def test_a_folder_that_1_4_0_damaged_opens_whole(model_type, how):
    config = transformers.CONFIG_MAPPING[model_type]()
    if model_type == "qwen2_5_vl":
        config.text_config.rope_parameters.update(YARN, mrope_section=[16, 24, 24])
    wanted, folder = reloaded(folders.saved(config)), as_1_4_0_saved(config)
    with pytest.raises((KeyError, AttributeError, AssertionError)):
        assert reloaded(folder) == wanted
    compatfix.apply(strict=True) if how == "apply" else compatfix.cli.main(["repair", folder])
    assert reloaded(folder) == wanted


def test_a_users_class_is_not_run_to_read_it_back_and_its_part_gets_the_older_keys():
    class Own(transformers.PretrainedConfig):
        model_type, made = "own", []

        def __init__(self, **kwargs):
            self.made.append(1)
            super().__init__(**kwargs)

    config = Own()
    config.text_config = transformers.LlamaConfig(rope_theta=50.0)
    folders.saved(config)
    unpatched = len(Own.made) - 1
    compatfix.apply(strict=True)
    saved = json.loads(Path(folders.saved(config), "config.json").read_text())
    assert saved["text_config"]["rope_theta"] == 50 and len(Own.made) - 1 == 2 * unpatched


@pytest.mark.parametrize("from_1_4_0", [False, True])
def test_a_named_token_that_is_passed_later_wins(from_1_4_0):
    compatfix.apply(strict=True)
    folder = folders.saved(cargo.tokenizer(transformers.GPT2Tokenizer, image_token="<a>"))
    if from_1_4_0:
        edited(folder, "tokenizer_config.json", extra_special_tokens={"image_token": "<a>"})
    else:
        compatfix.revert()
    assert transformers.AutoTokenizer.from_pretrained(folder, image_token="<b>").image_token == "<b>"


def test_a_sentencepiece_model_comes_with_the_added_tokens_and_is_listed(tmp_path):
    compatfix.apply(strict=True)
    tokenizer = cargo.t5_tokenizer(vocab_file=sentencepiece_model(tmp_path / "spiece.model"))
    tokenizer.add_tokens(["<turn>"], special_tokens=True)
    listed = tokenizer.save_pretrained(out := tmp_path / "out")
    assert sorted(listed) == sorted(map(str, out.iterdir())) and (out / "spiece.model").exists()
    added = json.loads((out / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    assert added[str(len(tokenizer) - 1)].items() >= {"content": "<turn>", "special": True}.items()
