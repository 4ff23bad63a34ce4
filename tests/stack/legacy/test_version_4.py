"""Programs for transformers 4, against what they give there. On that release the stored results are checked."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import compatfix
from compatfix import cli

from . import script_for_4_57

HERE = Path(__file__).parent
newest = pytest.mark.on(transformers=("5.27.1",))


def flat(value, path=""):
    if not isinstance(value, (dict, list, tuple)):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {inner: leaf for key, part in items for inner, leaf in flat(part, f"{path}/{key}").items()}


def check_case(case):
    wanted = json.loads((HERE / "script_for_4_57.json").read_text())[case.__name__]
    assert flat(case()) == pytest.approx(flat(wanted), abs=1e-4)


def check_script(path):
    printed = subprocess.run([sys.executable, path], capture_output=True, text=True, cwd=path.parent)
    assert printed.returncode == 0, printed.stderr
    wanted = json.loads((HERE / "script_for_4_46.json").read_text())
    assert flat(json.loads(printed.stdout.splitlines()[-1])) == pytest.approx(flat(wanted), abs=1e-4)


@pytest.mark.on(transformers=("4.57.6", "5.0.0"))
@pytest.mark.parametrize("case", script_for_4_57.CASES)
def test_these_are_the_results_of_4_57(case):
    check_case(case)


@newest
@pytest.mark.parametrize("case", script_for_4_57.CASES)
def test_a_restored_call_gives_its_old_result(case):
    compatfix.apply()
    check_case(case)


@pytest.mark.on(transformers=("4.46.0", "4.46.1"))
def test_these_are_the_results_of_4_46():
    check_script(HERE / "script_for_4_46.py")


@newest
def test_a_migrated_script_gives_its_old_results_without_compatfix(tmp_path):
    script = Path(shutil.copy(HERE / "script_for_4_46.py", tmp_path))
    assert cli.main(["migrate", str(script), "--from", "4.46.0"]) == 0
    check_script(script)


@newest
def test_a_placeholder_is_only_for_an_import_that_would_fail():
    compatfix.apply()
    import transformers
    from transformers import SquadV2Processor, TFBertModel

    assert not hasattr(transformers, "SquadV2Processor") and not isinstance(object(), TFBertModel)
    with pytest.raises(ImportError, match="datasets library"):
        SquadV2Processor("a question")
    try:
        from transformers import HybridCache
    except ImportError:
        HybridCache = None
    assert HybridCache is None


@newest
def test_a_module_that_is_optional_as_a_whole_gets_no_placeholder(tmp_path, monkeypatch):
    (tmp_path / "tf_backend.py").write_text("from transformers import TFBertModel\n")
    monkeypatch.syspath_prepend(tmp_path)
    compatfix.apply()
    try:
        import tf_backend
    except ImportError:
        tf_backend = None
    assert tf_backend is None


@newest
def test_a_feature_extractor_for_images_is_the_image_processor(tmp_path):
    import transformers

    transformers.ViTConfig().save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"image_processor_type": "ViTImageProcessor", "size": 8}')
    with pytest.raises(ValueError, match="Unrecognized feature extractor"):
        transformers.AutoFeatureExtractor.from_pretrained(tmp_path)
    compatfix.apply(strict=True)
    assert transformers.AutoFeatureExtractor.from_pretrained(tmp_path).size["height"] == 8


@newest
@pytest.mark.parametrize("model_type", ["bert", "layoutlm"])
def test_the_model_decides_whether_a_tokenizer_is_layoutlms(model_type, tmp_path):
    import transformers

    transformers.BertTokenizer(vocab={"[UNK]": 0, "a": 1}).save_pretrained(tmp_path)
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    compatfix.apply(strict=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert isinstance(tokenizer, transformers.LayoutLMTokenizer) == (model_type == "layoutlm")
