"""Doctor says that a model is the same on another release only where that was checked."""

import json

import pytest

from compatfix.files.formats import architectures


@pytest.mark.parametrize(
    ("config", "same_model", "text"),
    [
        ({"model_type": "bert"}, True, ""),
        ({"model_type": "bert", "position_embedding_type": "relative_key"}, False, "position_embedding_type"),
        ({"model_type": "a_model_of_your_own"}, None, "a_model_of_your_own"),
    ],
)
def test_a_model_of_transformers_4_on_5(command, tmp_path, config, same_model, text):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text(json.dumps({**config, "transformers_version": "4.57.6"}))
    (tmp_path / "pins.txt").write_text("transformers==5.27.1")
    status, out, _ = command("doctor", tmp_path / "model", "-r", tmp_path / "pins.txt", "--json")
    loading = json.loads(out)["loading"]
    assert (loading["same_model"], status) == (same_model, int(same_model is False)) and text in json.dumps(loading)


def test_the_text_part_of_a_composite_model_is_as_old_as_the_whole():
    assert architectures.is_shared("emu3_text_model") and not architectures.is_shared("gemma4_text")
