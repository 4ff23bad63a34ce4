"""What one release saves, another loads as the same thing. The other release runs in a child process."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import compatfix
import compatfix.cli
from compatfix.probes.kit import folders, models

from . import cargo

pytestmark = pytest.mark.on(transformers=("4.46.0",))
v4, v5 = pytest.mark.on(transformers=("4.46.0", "5.0.0")), pytest.mark.on(transformers=("5.0.0",))
YARN = {"rope_type": "yarn", "factor": 4.0}


def other_release(release, tmp_path):
    """A function that runs `cargo` with that release laid over this environment."""
    target = tmp_path / release
    subprocess.run(
        [
            shutil.which("uv"),
            "-q",
            "pip",
            "install",
            "--python",
            sys.executable,
            "--target",
            target,
            f"transformers=={release}",
        ],
        check=True,
    )

    def run(*words):
        start = f"import sys; sys.path[:0] = [{str(target)!r}, '.']; from tests.stack.files import cargo; cargo.main()"
        done = subprocess.run([sys.executable, "-c", start, *map(str, words)], capture_output=True, text=True)
        assert not done.returncode, done.stderr[-3000:]
        return json.loads(done.stdout.splitlines()[-1])

    return run


@pytest.mark.on(transformers=("5.27.1",))
@pytest.mark.parametrize("release", ["4.46.1", "4.57.6"])
def test_the_writer_the_reader_and_repair_are_each_enough(release, tmp_path):
    wanted = cargo.write(tmp_path / "stock")
    shutil.copytree(tmp_path / "stock", tmp_path / "repaired")
    for folder in (tmp_path / "repaired").iterdir():
        assert compatfix.cli.main(["repair", str(folder)]) == 0
    compatfix.apply(strict=True)
    cargo.write(tmp_path / "written")
    compatfix.revert()
    assert cargo.differing(wanted, cargo.read(tmp_path / "written")) == []
    hard = cargo.write(tmp_path / "hard", cargo.only_for_the_reader)
    stock, written, repaired, read, read_hard = other_release(release, tmp_path)(
        tmp_path, "stock", "written", "repaired", "+stock", "hard"
    )
    assert cargo.differing(hard, read_hard) == []
    assert len(cargo.differing(wanted, stock)) >= len(wanted) - 2
    assert [cargo.differing(wanted, one) for one in (written, repaired, read)] == [[], [], []]


@v5
def test_a_tokenizer_reloads_on_its_own_release_as_its_unpatched_save_does():
    things = [*cargo.only_for_the_reader().values(), cargo.t5_tokenizer(add_prefix_space=False)]

    def reloaded(folder):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        return (
            type(tokenizer),
            tokenizer.model_input_names,
            tokenizer.backend_tokenizer.to_str(),
            cargo.answer(tokenizer),
        )

    stock = [folders.saved(one) for one in things]
    wanted = list(map(reloaded, stock))
    assert [compatfix.cli.main(["repair", str(one)]) for one in stock] == [1, 1, 0]
    compatfix.apply(strict=True)
    written = [folders.saved(one) for one in things]
    compatfix.revert()
    assert list(map(reloaded, written)) == wanted == list(map(reloaded, stock))


def sentencepiece_model(file):
    """The pieces of `cargo.t5_tokenizer`, of which the first three are control pieces."""
    pieces = [
        b"\x0a%c%s\x15\0\0\x80\xbf%s" % (len(one), one, b"\x18\x03" * (at < 3))
        for at, one in enumerate(map(str.encode, cargo.T5_PIECES))
    ]
    file.write_bytes(b"".join(b"\x0a%c%s" % (len(one), one) for one in pieces))
    return str(file)


@v5
@pytest.mark.parametrize("original", ["spiece.model", "out/spiece.model"])
def test_a_retrained_tokenizer_does_not_get_the_sentencepiece_model_of_its_base(original, tmp_path, said):
    compatfix.apply(strict=True)
    (out := tmp_path / "out").mkdir()
    base = cargo.t5_tokenizer(vocab_file=sentencepiece_model(tmp_path / original))
    base.save_pretrained(out)
    assert (out / "spiece.model").exists()
    retrained = base.train_new_from_iterator(["some new text"] * 5, 30)
    assert not Path(folders.saved(retrained), "spiece.model").exists()
    retrained.save_pretrained(out)
    is_the_only_one = original.startswith("out")
    assert (out / "spiece.model").exists() == bool(said("saved there before")) == is_the_only_one


@v5
@pytest.mark.parametrize("is_plain", [False, True])
def test_a_second_tokenizer_leaves_no_vocabulary_of_the_first(is_plain, tmp_path):
    compatfix.apply(strict=True)
    first = cargo.tokenizer(transformers.GPT2Tokenizer)
    first.save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_text("my own notes")
    second = first.train_new_from_iterator(["some new text"] * 5, 300)
    if is_plain:
        transformers.PreTrainedTokenizerFast(tokenizer_object=second.backend_tokenizer).save_pretrained(tmp_path)
        assert not (tmp_path / "vocab.json").exists() and not (tmp_path / "merges.txt").exists()
    else:
        second.save_pretrained(tmp_path)
        assert json.loads((tmp_path / "vocab.json").read_text()) == second.backend_tokenizer.get_vocab(False)
        assert "e x" in (tmp_path / "merges.txt").read_text()
    assert (tmp_path / "vocab.txt").read_text() == "my own notes"


def edited(folder, name="config.json", **keys):
    file = Path(folder, name)
    file.write_text(json.dumps({**json.loads(file.read_text()), **keys}))
    return folder


def frequencies(model):
    return next(one.inv_freq for one in model.modules() if hasattr(one, "inv_freq"))


def in_both_spellings():
    both = {"rope_theta": 500.0, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
    return edited(folders.saved(models.llama(rope_theta=500.0)), **both)


@pytest.mark.parametrize("patched", [False, True])
def test_yarn_that_is_added_by_hand_is_used_with_the_saved_base(patched, said):
    if patched:
        compatfix.apply(strict=True)
    model = transformers.LlamaForCausalLM.from_pretrained(edited(in_both_spellings(), rope_scaling=YARN))
    assert torch.equal(frequencies(model), frequencies(models.llama(rope_theta=500.0, rope_scaling=dict(YARN))))
    assert bool(said("uses rope_scaling")) == patched


def test_a_load_a_change_and_a_save_leave_no_stale_spelling(said):
    compatfix.apply(strict=True)
    model = transformers.LlamaForCausalLM.from_pretrained(in_both_spellings())
    model.config.rope_theta = 900.0
    text = Path(folders.saved(model.bfloat16()), "config.json").read_text()
    assert "900.0" in text and "500.0" not in text and "float32" not in text and not said("Make them agree")


def test_rope_parameters_of_a_newer_folder_can_be_read_and_changed():
    compatfix.apply(strict=True)
    model = transformers.LlamaForCausalLM.from_pretrained(in_both_spellings())
    assert "taken" not in Path(folders.saved(model), "config.json").read_text()
    assert model.config.rope_parameters["rope_theta"] == 500
    model.config.rope_parameters["rope_theta"] = 70.0
    assert torch.equal(frequencies(type(model)(model.config)), frequencies(models.llama(rope_theta=70.0)))


@v4
def test_a_later_rope_theta_wins_over_the_rope_parameters_that_were_read():
    compatfix.apply(strict=True)
    model = transformers.LlamaForCausalLM.from_pretrained(in_both_spellings(), rope_theta=70.0)
    assert torch.equal(frequencies(model), frequencies(models.llama(rope_theta=70.0)))


def test_a_chat_template_that_is_edited_in_one_place_is_named(said):
    compatfix.apply(strict=True)
    folder = folders.saved(transformers.PreTrainedTokenizerFast(tokenizer_object=folders.byte_level_tokenizer()[0]))
    Path(edited(folder, "tokenizer_config.json", chat_template="old words"), "chat_template.jinja").write_text(
        "new words"
    )
    transformers.AutoTokenizer.from_pretrained(folder)
    assert "new words" in said("old words")[0]


@v4
def test_a_setting_that_this_release_lacks_raises():
    compatfix.apply()
    folder = edited(
        folders.saved(models.llama()), transformers_version="5.27.1", per_layer_config={"0": {"head_dim": 4}}
    )
    with pytest.raises(compatfix.NewerFormatError, match=r"per_layer_config.*transformers>=5"):
        transformers.AutoConfig.from_pretrained(folder)


@v4
@pytest.mark.parametrize("how", ["constructor", "keyword", "attribute"])
def test_rope_parameters_in_code(how):
    compatfix.apply(strict=True)
    given, config = {**YARN, "rope_theta": 100.0}, models.llama().config
    if how == "keyword":
        model = transformers.AutoModelForCausalLM.from_pretrained(folders.saved(models.llama()), rope_parameters=given)
    else:
        config.rope_parameters = given
        model = models.llama(rope_parameters=given) if how == "constructor" else transformers.LlamaForCausalLM(config)
    assert torch.equal(frequencies(model), frequencies(models.llama(rope_theta=100.0, rope_scaling=dict(YARN))))


@pytest.mark.on(transformers=("4.46.0", "4.51.0"))
def test_a_release_that_computes_yarn_wrongly_says_so_if_the_fix_is_excluded(said):
    compatfix.apply(strict=True, exclude=["yarn-length"])
    model = models.llama(rope_scaling={**YARN, "original_max_position_embeddings": 16})
    type(model).from_pretrained(folders.saved(model))
    assert said("YaRN ignores original_max_position_embeddings")


@v5
def test_olmo3s_base_reaches_every_layer():
    compatfix.apply(strict=True)
    config = transformers.AutoConfig.from_pretrained(folders.written({}, {"model_type": "olmo3", "rope_theta": 77.0}))
    assert config.rope_parameters.get("sliding_attention", config.rope_parameters)["rope_theta"] == 77


@pytest.mark.parametrize(
    "build", [models.mixtral, lambda: models.llama(tie_word_embeddings=True)], ids=["experts", "tied"]
)
def test_a_model_that_was_saved_from_its_wrapper_loads(build):
    from safetensors.torch import load_file

    compatfix.apply(strict=True)
    model = build()
    saved = load_file(f"{folders.saved(model)}/model.safetensors")
    folder = folders.written({f"module._orig_mod.{name}": one for name, one in saved.items()}, model.config.to_dict())
    assert not folders.changed(model, type(model).from_pretrained(folder))


def test_an_earlier_wrapper_of_from_pretrained_gets_the_callers_arguments():
    stock = transformers.PreTrainedModel.from_pretrained.__func__
    transformers.PreTrainedModel.from_pretrained = classmethod(lambda *args, **kwargs: stock(*args, **kwargs).train())
    compatfix.apply(strict=True)
    assert transformers.LlamaForCausalLM.from_pretrained(folders.saved(models.llama())).training


def test_a_stage_that_fails_leaves_the_unpatched_result(said, monkeypatch):
    from compatfix.files.formats import configs

    compatfix.apply()
    monkeypatch.setattr(configs, "translate", lambda *_: 1 / 0)
    model = models.llama()
    assert not folders.changed(model, type(model).from_pretrained(folders.saved(model))) and said("ZeroDivisionError")
