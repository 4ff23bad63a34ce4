"""The flags of TRL's example scripts of 0.8 (Sft, Dpo) and 0.9 to 0.12. The parser itself takes `--config`."""

# No postponed annotations: the parser reads them.
from dataclasses import dataclass
from typing import Optional


@dataclass
class _Common:
    dataset_name: Optional[str] = None
    gradient_checkpointing_use_reentrant: bool = False


@dataclass
class SftScriptArguments(_Common):
    dataset_name: str = "timdettmers/openassistant-guanaco"
    dataset_text_field: Optional[str] = None
    dataset_train_name: str = "train"
    dataset_test_name: str = "test"
    max_seq_length: int = 512
    packing: bool = False


@dataclass
class DpoScriptArguments(_Common):
    beta: float = 0.1
    max_length: int = 512
    max_prompt_length: int = 128
    max_target_length: int = 128
    sanity_check: bool = False
    ignore_bias_buffers: bool = False
    generate_during_eval: bool = False


@dataclass
class SFTScriptArguments(_Common):
    dataset_name: str = "timdettmers/openassistant-guanaco"
    dataset_train_split: str = "train"
    dataset_test_split: str = "test"


@dataclass
class DPOScriptArguments(_Common):
    dataset_train_split: str = "train"
    dataset_test_split: str = "test"
    sanity_check: bool = False
    ignore_bias_buffers: bool = False


@dataclass
class RewardScriptArguments(SFTScriptArguments):
    dataset_name: str = "trl-lib/ultrafeedback_binarized"
