"""Which releases, which of their tests, and which of those assert a bug that compatfix fixes."""

from __future__ import annotations

from typing import NamedTuple

from compatfix.core.releases import NEWEST_TESTED

STACKS = {
    "newest": NEWEST_TESTED,
    "4.57": {"transformers": "4.57.6", "accelerate": "1.12.0", "peft": "0.17.1", "trl": "0.24.0"},
}
# What the tests import besides.
NEEDS = (
    "pytest",
    "pytest-timeout",
    "parameterized",
    "sentencepiece",
    "diffusers",
    "datasets",
    "scipy",
    "pillow",
    "rich",
    "wrapt",
    "PyYAML",
)


class Suite(NamedTuple):
    """`files` are patterns under tests/, `chosen` is pytest's -k, and `in_sdist` says where the tests are."""

    files: str
    chosen: str
    in_sdist: bool


# Those that need the Hub or a GPU fail or are skipped on both sides. Those that start other programs are left out.
SUITES = {
    "transformers": Suite(
        "trainer/test_trainer.py trainer/test_trainer_callback.py trainer/test_trainer_checkpointing.py "
        "trainer/test_trainer_data.py trainer/test_trainer_evaluation.py trainer/test_trainer_utils.py "
        "trainer/test_data_collator.py",
        "not (Hub or HyperParameter or end_to_end or launch or distributed or compile)",
        in_sdist=False,
    ),
    "accelerate": Suite(
        "test_accelerator.py test_data_loader.py test_optimizer.py test_state_checkpointing.py",
        "not (map_location or distributed)",
        in_sdist=True,
    ),
    "peft": Suite(
        "test_custom_models.py test_low_level_api.py",
        "(LoRA and (save_pretrained or merge_layers or only_params_are_updated) and (MLP or Emb)) or low_level",
        in_sdist=True,
    ),
    "trl": Suite(
        "test_collators.py test_data_utils.py test_dpo_trainer.py test_sft_trainer.py", "Collator or Pack", False
    ),
}

# By the end of a test's name, without its parameters: the fix whose bug it asserts.
ASSERT_A_FAULT: dict[str, str] = {}
