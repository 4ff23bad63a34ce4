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
    "protobuf",
    "diffusers",
    "datasets",
    "scipy",
    "pillow",
    "rich",
    "wrapt",
    "PyYAML",
)


class Suite(NamedTuple):
    """`files` are patterns under tests/, `chosen` is pytest's -k, and `in_sdist` says where the tests are.

    `quick` chooses the part that CI runs. One with a `driver` only has mixins, and downloads small tokenizers.
    """

    package: str
    files: str
    chosen: str
    in_sdist: bool
    quick: str = ""
    driver: bool = False


# Those that need the Hub or a GPU fail or are skipped on both sides. Those that start other programs are left out.
SUITES = {
    "common": Suite(
        "transformers",
        "test_driver.py",
        "not (compile or export or equivalence or sdpa_inference or eager_matches)",
        in_sdist=True,
        quick="test_config or (Olmoe and not rope) or (Tokenizer and (save or chat_template))",
        driver=True,
    ),
    "trainer": Suite(
        "transformers",
        "trainer/test_trainer.py trainer/test_trainer_callback.py trainer/test_trainer_checkpointing.py "
        "trainer/test_trainer_data.py trainer/test_trainer_evaluation.py trainer/test_trainer_utils.py "
        "trainer/test_data_collator.py",
        "not (Hub or HyperParameter or end_to_end or launch or distributed or compile)",
        in_sdist=False,
    ),
    "accelerate": Suite(
        "accelerate",
        "test_accelerator.py test_data_loader.py test_optimizer.py test_state_checkpointing.py",
        "not (map_location or distributed)",
        in_sdist=True,
        quick="test_data_loader or test_optimizer",
    ),
    "peft": Suite(
        "peft",
        "test_custom_models.py test_low_level_api.py",
        "(LoRA and (save_pretrained or merge_layers or only_params_are_updated) and (MLP or Emb)) or low_level",
        in_sdist=True,
        quick="save_pretrained and Vanilla and LoRA and (1 or 2)",
    ),
    "trl": Suite(
        "trl", "test_collators.py test_data_utils.py test_dpo_trainer.py test_sft_trainer.py", "Collator or Pack", False
    ),
}

# By the end of a test's name, without its parameters: the fix whose bug it asserts.
ASSERT_A_FAULT = {
    # transformers 4.46 reads a chat template only from tokenizer_config.json.
    "::test_chat_template": "older-spellings",
    "::test_chat_template_dict_saving": "older-spellings",
}
