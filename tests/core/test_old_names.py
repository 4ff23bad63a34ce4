"""The tables of what has vanished, as doctor, `explain` and the docs read them."""

import json
import subprocess
import sys

import pytest

from compatfix.core import catalogue
from compatfix.core.versions import Unpinned
from compatfix.legacy import lookup, names
from tools import name_table

NEW = {"transformers": "5.27.1", "accelerate": "1.16.0", "trl": "1.20.0", "peft": "0.22.0"}
OLD = {"transformers": "4.38.2", "accelerate": "0.27.2", "trl": "0.8.6", "peft": "0.9.0"}


def run(*words, given=""):
    return subprocess.run([sys.executable, *words], input=given, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("ask", "since", "restored", "instead"),
    [
        (lambda stack: lookup.imported("transformers.AdamW", stack), "4.50.0", True, "torch.optim.AdamW"),
        (lambda stack: lookup.imported("transformers.deepspeed.HfDeepSpeedConfig", stack), "4.46.0", True, "integrat"),
        (lambda stack: lookup.imported("accelerate.DistributedType.TPU", stack), "1.0.0", True, "XLA"),
        (lambda stack: lookup.imported("trl.PPOTrainer", stack), "1.13.0", False, "trl<0.12"),
        (lambda stack: lookup.imported("trl.core.PPODecorators", stack), "0.25.0", False, ""),
        (lambda stack: lookup.keyword("SFTTrainer", "max_seq_length", stack), "0.13.0", True, "SFTConfig(max_length="),
        (lambda stack: lookup.keyword("DPOTrainer", "reference_free", stack), "0.13.0", False, "CPOTrainer"),
        (lambda stack: lookup.keyword("SFTConfig", "warmup_ratio", stack), "5.15.0", True, "warmup_steps"),
        (lambda stack: lookup.keyword("TrainingArguments", "save_safetensors", stack, False), "5.0.0", False, "leave"),
        (lambda stack: lookup.keyword("TrainingArguments", "save_safetensors", stack, True), "5.0.0", True, "leave"),
        (lambda stack: lookup.attribute("SFTTrainer", "tokenizer", stack), "5.0.0", True, "processing_class"),
        (lambda stack: lookup.override("Trainer", "log", ["self", "logs"], stack), "4.47.0", True, "start_time"),
        (lambda stack: lookup.override("DPOTrainer", "dpo_loss", ["self"], stack), "0.29.0", False, "compute_loss"),
    ],
)
def test_lookup(ask, since, restored, instead):
    found = ask(NEW)
    assert (found.since, found.restored) == (since, restored) and instead in found.instead
    assert ask(OLD) is None
    assert ask(dict.fromkeys(NEW, Unpinned("any"))) == found


def test_what_still_works_is_not_reported():
    assert lookup.imported("transformers.Trainer", NEW) is None
    assert lookup.keyword("TrainingArguments", "learning_rate", NEW) is None
    assert lookup.override("Trainer", "compute_loss", ["self", "model", "inputs", "**"], NEW) is None
    assert lookup.imported("trl.PPOTrainer", {"trl": "1.0.0"}).restored


def test_every_row_has_a_fix_and_a_hook_for_its_module():
    assert {row.fix_id for row in lookup.everything()} <= set(catalogue.INDEX)
    lazy = {"transformers.generation", "trl.trainer", "trl.models", *(row.old for row in names.NAMES)}
    for row in (row for row in names.NAMES if ":" in row.old):
        hooked = {hook.module for hook in catalogue.load(f"old-{row.package}-names").hooks}
        is_architecture = ".models." in row.old and ".modeling_" in row.old  # these are found as they are imported
        assert is_architecture or row.old.partition(":")[0] in hooked | lazy, row


def test_the_tables_import_nothing_heavy_and_apply_does_not_load_them():
    code = "import sys, compatfix; compatfix.apply(); assert 'compatfix.legacy.names' not in sys.modules"
    assert run("-c", f"{code}; import compatfix.legacy.lookup; assert 'torch' not in sys.modules").returncode == 0


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        ("TypeError: Got unsupported ScalarType BFloat16", 'dtype="float32"'),
        ("AttributeError: 'BaseModelOutputWithPooling' object has no attribute 'norm'", ".pooler_output"),
        ("TypeError: embedding(): argument 'indices' (position 2) must be Tensor, not BatchEncoding", "return_dict"),
        ("cannot import name 'BERT_INPUTS_DOCSTRING' from 'transformers.models.bert.modeling_bert'", "auto_docstring"),
        ("KeyError: 'translation'", "old-pipelines"),
    ],
)
def test_explain_knows_the_errors_of_code_for_transformers_4(command, error, advice):
    status, out, _ = command("explain", error)
    assert status == 0 and advice in out


def test_explain_takes_a_name_or_a_keyword():
    assert "torch.optim.AdamW" in run("-m", "compatfix", "explain", "AdamW").stdout
    assert "SFTConfig(max_seq_length=)" in run("-m", "compatfix", "explain", "max_seq_length").stdout
    assert run("-m", "compatfix", "explain", "NoSuchName").returncode == 2


def test_doctor_fails_on_a_pair_that_cannot_work_and_names_the_nearest():
    pins = "transformers==4.41.2\naccelerate==0.33.0\ntorch==2.3.0\npeft==0.14.0\n"
    doctor = run("-m", "compatfix", "doctor", "--json", "-r", "-", given=pins)
    clash = next(fix for fix in json.loads(doctor.stdout)["fixes"] if fix["id"] == "peft-missing-names")
    assert (doctor.returncode, clash["nearest_without"]) == (1, {"peft": "0.13.2", "transformers": "4.43.0"})


def test_the_page_of_names_is_current():
    assert name_table.PAGE.read_text() == name_table.text(), "run: python -m tools.name_table"
