"""Code written for an earlier TRL or PEFT."""

import json
import pickle
import sys
from pathlib import Path

import pytest

import compatfix
from compatfix.core import catalogue
from compatfix.core.versions import Span
from compatfix.doctor import verification
from compatfix.legacy import meanings, names
from compatfix.probes.kit import pairs

from ..conftest import STACK

pytestmark = pytest.mark.on(trl=("0.8.0",), peft=())
refactored = pytest.mark.on(trl=("0.29.0",))
# Written by TRL 0.8.6 with eos trained, where the matrix runs the same test against upstream's own code.
WANTED = json.loads((Path(__file__).parent / "script_for_trl_0_8.json").read_text())

if STACK["trl"] and STACK["peft"]:  # once for all forks
    from . import script_for_trl_0_8 as script


def test_a_script_for_0_8_gives_what_it_gives_there():
    compatfix.apply()
    found = {name: case() for name, case in script.CASES.items()}
    assert {name: got for name, got in found.items() if got != pytest.approx(WANTED[name], abs=3e-4)} == {}


def test_every_row_imports_or_says_what_to_do():
    from .test_old_names import check_row

    compatfix.apply()
    for path in dict.fromkeys(row.old for row in names.NAMES if row.package in ("trl", "peft")):
        check_row(path)


@refactored
def test_a_call_in_todays_form_is_untouched(said):
    def rows():
        return [script.preferences.trainer_for(method).train_dataset.to_list() for method in ("SFT", "DPO")]

    stock = rows()
    compatfix.apply(only=["old-trl-arguments", "old-trl-names", "old-training-arguments"])
    assert rows() == stock and not said("")


@refactored
def test_old_configs_and_flags(said, tmp_path):
    compatfix.apply()
    from trl.commands.cli_utils import SFTScriptArguments, TrlParser

    trl = script.trl
    made = trl.SFTConfig("out", max_seq_length=7, gradient_checkpointing=True)
    assert (made.max_length, made.bf16, made.gradient_checkpointing) == (7, False, True) and said("bf16=False")
    assert b"compatfix" not in pickle.dumps(made)
    (tmp_path / "run.yaml").write_text("torch_dtype: bfloat16\nlogging_steps: 3\n")
    sys.argv[1:] = ["--config", str(tmp_path / "run.yaml"), "--max_seq_length", "9"]
    _, config, model = TrlParser((SFTScriptArguments, trl.SFTConfig, trl.ModelConfig)).parse_args_and_config()
    assert (config.max_length, config.max_seq_length, config.logging_steps, config.bf16) == (9, 9, 3, False)
    assert (model.dtype, model.torch_dtype, model.trust_remote_code) == ("bfloat16", "bfloat16", False)


@refactored
def test_the_old_parser_gives_the_old_defaults_and_a_flag_wins():
    compatfix.apply()
    from trl.commands.cli_utils import TrlParser

    sys.argv[1:] = ["--output_dir", "out", "--gradient_checkpointing"]
    (config,) = TrlParser((script.trl.DPOConfig,)).parse_args_and_config()
    assert (config.bf16, config.logging_steps, config.gradient_checkpointing) == (False, 500, True)


@pytest.mark.on(trl=("0.13.0", "0.23.0"), transformers=("5.3.0",))
def test_a_trl_with_all_three_clashes_trains():
    clashes = [catalogue.load(f"trl-{name}") for name in ("removed-imports", "optional-packages", "warnings-issued")]
    results = verification.run([verification.Task.of(fix, verification.UNPATCHED) for fix in clashes])
    assert [verdict for _, verdict, _ in results] == [verification.BROKEN] * 3
    compatfix.apply(strict=True)
    assert [step().global_step for step in pairs.STEPS["trl"].values()] == [1, 1]


@refactored
def test_dpo_config_limits_each_part():
    compatfix.apply()
    trainer = script.preferences.trainer_for("DPO", max_prompt_length=1, max_completion_length=2)
    assert [len(trainer.train_dataset[0][name]) for name in ("prompt_ids", "chosen_ids")] == [1, 2]


@refactored
def test_what_would_train_differently_is_refused():
    compatfix.apply()

    class Own(script.trl.DPOTrainer):
        def dpo_loss(self, *scores):
            return scores

    with pytest.raises(compatfix.OldArgumentError, match="overrides dpo_loss"):
        script.losses(Own, script.PAIRS, beta=0.1)
    with pytest.raises(compatfix.OldArgumentError, match="reference_free"):
        script.losses(script.trl.DPOTrainer, script.PAIRS, reference_free=True)


def test_the_table_of_changed_defaults_agrees_with_this_release():
    import trl

    seen, wrong = set(), []
    for row in (row for row in meanings.DEFAULTS if row.package == "trl"):
        for name in (name for name in row.classes if hasattr(trl, name) and (name, row.keyword) not in seen):
            if Span(row.since).covers(STACK["trl"]) or row.keyword not in getattr(trl, name).__dataclass_fields__:
                continue
            seen.add((name, row.keyword))
            if getattr(trl, name).__dataclass_fields__[row.keyword].default != row.old:
                wrong.append((name, row))
    assert not wrong
