"""`repair` and doctor on saved folders, without torch."""

import json
import subprocess
import sys

import pytest

from compatfix.cli import main

LLAMA = {"model_type": "llama", "transformers_version": "5.27.1", "dtype": "bfloat16"}
TOKENIZER = {"backend": "tokenizers", "tokenizer_class": "TokenizersBackend", "extra_special_tokens": ["<tool>"]}


def rope(base=500000.0):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": base}}


def saved(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in (files or {"config": {**LLAMA, **rope()}, "tokenizer_config": TOKENIZER}).items():
        (folder / f"{name}.json").write_text(content if isinstance(content, str) else json.dumps(content))
    return str(folder)


def contents(folder):
    return {one.name: one.read_bytes() for one in folder.iterdir()}


def pinned(tmp_path, release):
    (tmp_path / "serving.txt").write_text(f"transformers=={release}\n")
    return "-r", str(tmp_path / "serving.txt")


def test_doctor_answers_first_with_the_key_and_both_values(tmp_path, capsys):
    folder = saved(tmp_path / "model", config={**LLAMA, **rope()})
    assert main(["doctor", folder, *pinned(tmp_path, "4.57.6")]) == 1
    first, second, *_ = capsys.readouterr().out.splitlines()
    assert first == "No: this folder loads as a different model on transformers 4.57.6."
    assert "rope_theta should be 500000.0, and would be 10000.0" in second
    assert main(["doctor", folder, *pinned(tmp_path, "5.3.0")]) == 0
    assert capsys.readouterr().out.startswith("Yes")


def test_a_setting_at_the_older_default_is_no_difference(tmp_path):
    assert main(["doctor", saved(tmp_path, config={**LLAMA, **rope(10000.0)})]) == 0


def test_doctor_says_that_it_did_not_check_the_modules_of_sentence_transformers(tmp_path, command):
    status, out, _ = command("doctor", saved(tmp_path, config={**LLAMA, **rope(10000.0)}, modules="[]"))
    assert status == 0 and out.startswith("Cannot tell") and "modules.json" in out


def test_a_trainers_folder_is_asked_about_when_the_pins_are_another_machines(tmp_path, capsys):
    folder = saved(tmp_path / "run", config={**LLAMA, **rope()}, trainer_state={"global_step": 1})
    assert main(["doctor", folder, *pinned(tmp_path, "4.57.6"), "--json"]) == 1
    answer = json.loads(capsys.readouterr().out)
    assert answer["loading"]["same_model"] is False and answer["packages"]["transformers"] == "5.27.1"


def test_repair_prints_each_change_and_makes_none_the_second_time(tmp_path, capsys):
    folder = saved(tmp_path)
    before = contents(tmp_path)
    assert main(["repair", folder, "--dry-run"]) == 0 and contents(tmp_path) == before
    assert "set rope_theta to 500000.0" in capsys.readouterr().out
    assert main(["repair", folder]) == 0 and main(["doctor", folder]) == 0
    after = contents(tmp_path)
    assert after.keys() == before.keys() and json.loads(after["config.json"]).items() >= {**LLAMA, **rope()}.items()
    capsys.readouterr()
    assert main(["repair", folder]) == 0 and contents(tmp_path) == after
    assert capsys.readouterr().out == "Nothing to repair.\n"


def test_a_first_token_that_is_not_bos_token_does_not_ask_for_it(tmp_path, command):
    single = [{"SpecialToken": {"id": "<cls>"}}, {"Sequence": {"id": "A"}}]
    config = {"backend": "tokenizers", "tokenizer_class": "GPTNeoXTokenizer", "bos_token": "<s>"}
    status, out, _ = command(
        "repair", saved(tmp_path, tokenizer_config=config, tokenizer={"post_processor": {"single": single}})
    )
    assert status == 1 and "post_processor" in out
    assert json.loads((tmp_path / "tokenizer_config.json").read_text())["add_bos_token"] is False


def test_spellings_that_disagree_are_left_to_the_user(tmp_path, capsys):
    folder = saved(tmp_path, config={**LLAMA, **rope(), "rope_theta": 7.0})
    assert main(["repair", folder]) == 1
    assert "rope_theta is 7.0, but rope_parameters.rope_theta says 500000.0" in capsys.readouterr().out
    assert json.loads((tmp_path / "config.json").read_text())["rope_theta"] == 7


@pytest.mark.parametrize(
    ("place", "files", "cause"),
    [
        ("model", {"config": {**LLAMA, **rope()}, "tokenizer_config": "{"}, "tokenizer_config.json is not JSON"),
        ("model", {"config": "[]"}, "not a JSON object"),
        ("model", {"tokenizer_config": {**TOKENIZER, "tokenizer_class": "GPT2Tokenizer"}, "tokenizer": {}}, "damaged"),
        ("model", {"notes": {}}, "holds no saved model"),
        ("hub/models--a--b/snapshots/0", {}, "Hub's cache"),
        ("read-only", {}, "read-only"),
    ],
)
def test_a_folder_that_cannot_be_repaired_is_named_and_loses_nothing(place, files, cause, tmp_path, capsys):
    folder = saved(tmp_path / place, **files)
    (tmp_path / place).chmod(0o555 if place == "read-only" else 0o755)
    before = contents(tmp_path / place)
    assert main(["repair", folder]) == 2
    assert cause in capsys.readouterr().err and contents(tmp_path / place) == before


def test_a_config_with_a_byte_order_mark_is_repaired_alike(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({**LLAMA, **rope()}), "utf-8-sig")
    assert main(["repair", str(tmp_path)]) == 0
    assert json.loads((tmp_path / "config.json").read_text())["rope_theta"] == 500000


def test_repair_imports_neither_torch_nor_transformers(tmp_path):
    code = "import sys; sys.modules.update(torch=None, transformers=None); from compatfix.cli import main; exit(main())"
    assert subprocess.run([sys.executable, "-c", code, "repair", saved(tmp_path)]).returncode == 0


def test_doctor_answers_for_several_folders_with_a_line_each(tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path / "same", config={**LLAMA, **rope(10000.0)})
    saved(tmp_path / "other", config={**LLAMA, **rope()})
    saved(tmp_path / "sweep" / "run", config={**LLAMA, **rope()}, trainer_state={"global_step": 1})
    pins = pinned(tmp_path, "4.57.6")
    status, out, _ = command("doctor", "same", "other", *pins)
    assert status == 1 and out.splitlines()[:2] == [
        "same: loads as the same model on transformers 4.57.6",
        "other: loads as a different model on transformers 4.57.6",
    ]
    runs = json.loads(command("doctor", "same", "sweep", "--json", *pins)[1])["runs"]
    assert [(one["name"], one["loading"]["same_model"]) for one in runs] == [("same", True), ("sweep/run", False)]
    assert command("doctor", "same", "same/", *pins)[0] == 0

    status, out, _ = command("doctor", "same", "serving.txt", *pins)
    assert status == 2 and "serving.txt: cannot be read" in out and "same: loads" in out
    assert command("doctor", "same", "typo")[::2] == (2, "compatfix: no such folder: typo\n")


def test_an_empty_weight_file_is_named(tmp_path, command):
    saved(tmp_path, config={**LLAMA, **rope(), "tie_word_embeddings": True})
    (tmp_path / "model.safetensors").touch()
    status, _, errors = command("doctor", tmp_path)
    assert status == 2 and "model.safetensors has a damaged header" in errors and "adapter" not in errors


@pytest.mark.parametrize("name", ["doctor", "repair"])
def test_offsets_past_the_end_of_a_weight_file_are_named(name, tmp_path, command):
    saved(tmp_path, config={**LLAMA, **rope(), "tie_word_embeddings": True})
    entry = {"dtype": "F32", "shape": [2, 2], "data_offsets": [0, 2**60]}
    header = json.dumps({"lm_head.weight": entry, "embed.weight": entry}).encode()
    (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    status, _, errors = command(name, tmp_path)
    assert status == 2 and "shorter than its header says" in errors


def test_text_that_is_not_ascii_survives(tmp_path, command):
    texts = {"_name_or_path": "é\ud800"}
    saved(tmp_path, config={**LLAMA, **rope(), **texts}, tokenizer_config={**TOKENIZER, **texts})
    assert command("repair", tmp_path)[0] == 0 and (tmp_path / "config.json").read_bytes().isascii()
    assert all(json.loads(file.read_bytes()).items() >= texts.items() for file in tmp_path.iterdir())


@pytest.mark.parametrize("model_type", ["gemma4_text", "a-users-own"])
def test_an_architecture_that_the_table_was_not_checked_on_is_left_alone(model_type, tmp_path, command):
    saved(tmp_path, config={**LLAMA, **rope(), "model_type": model_type})
    before = contents(tmp_path)
    assert command("repair", tmp_path)[0] == 0 and contents(tmp_path) == before
