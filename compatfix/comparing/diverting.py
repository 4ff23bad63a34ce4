"""Under a recording, the libraries save into the scratch folder and upload nothing.

A path that is saved to has a mirror there. A load from that path sees the mirror's files over the real ones, so a
script that saves something and loads it again goes on as it would.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from compatfix.core import functions
from compatfix.core.declarations import SCRATCH
from compatfix.core.fix import Hook
from compatfix.core.patching import Patcher, Wrapper

_MADE = "made-folders"  # a file in the scratch folder
_PATH_PARAMETERS = (
    *("save_directory", "output_dir", "path", "f", "filename", "json_file_path", "log_dir", "input_dir", "checkpoint"),
    *("pretrained_model_name_or_path", "model_name_or_path", "model_id", "peft_model_id", "resume_from_checkpoint"),
)
Divert = Callable[[Path], Path]


def _scratch() -> Path:
    return Path(os.environ[SCRATCH]).resolve()


def _mirror(path: Path) -> Path:
    real, scratch = path.resolve(), _scratch()
    if real.is_relative_to(scratch) and not real.is_relative_to(scratch / "views"):
        return real
    return scratch.joinpath("saved", real.drive.strip(":\\"), *real.parts[1:])


def _to_folder(path: Path) -> Path:
    """The real folder is made too, as the script may put files of its own there. `remove_made_folders` undoes that."""
    real = path.resolve()
    for folder in reversed([real, *real.parents]):
        with suppress(OSError):  # it is there, or cannot be made
            folder.mkdir()
            with open(_scratch() / _MADE, "ab") as made:
                made.write(os.fsencode(folder) + b"\0")
    return _to_file(path)


def _to_file(path: Path) -> Path:
    mirror = _mirror(path)
    mirror.parent.mkdir(parents=True, exist_ok=True)
    return mirror


def _off_existing_file(path: Path) -> Path:
    """For the script's own files, which it may read back in any way: a new one is written where it asked."""
    return _to_file(path) if path.is_file() or _was_made(path.parent) else path


def _was_made(folder: Path) -> bool:
    return folder.resolve() in _made_folders(_scratch())


def _made_folders(scratch: Path) -> list[Path]:
    listed = (scratch / _MADE).read_bytes() if (scratch / _MADE).exists() else b""
    return [Path(os.fsdecode(one)) for one in listed.split(b"\0") if one]


def remove_made_folders(scratch: Path) -> None:
    """After the recording, those that it made and that are still empty."""
    for folder in sorted(_made_folders(scratch), reverse=True):
        with suppress(OSError):
            folder.rmdir()


def _as_saved(path: Path) -> Path:
    mirror = _mirror(path)
    if not os.path.exists(mirror) or mirror == path.resolve():
        return path
    if not (mirror.is_dir() and path.is_dir()):
        return mirror
    (_scratch() / "views").mkdir(exist_ok=True)
    view = Path(tempfile.mkdtemp(dir=_scratch() / "views"))
    for name in {*os.listdir(path), *os.listdir(mirror)}:
        (view / name).symlink_to(_as_saved(path / name).absolute())
    return view


def _diverted(divert: Divert, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `stock` with another path. An open file, a Hub id and the like are passed on."""

    def changed(name: str, value: object) -> object:
        if name not in _PATH_PARAMETERS or not isinstance(value, (str, os.PathLike)):
            return value
        other = divert(Path(value))
        return value if other == Path(value) else str(other) if isinstance(value, str) else other

    names = [*functions.parameters(stock), *[""] * len(args)]
    return stock(*map(changed, names, args), **{name: changed(name, value) for name, value in kwargs.items()})


def _save(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _diverted(_to_folder, stock, *args, **{**kwargs, **dict.fromkeys({"push_to_hub"} & {*kwargs}, False)})


def _save_state(stock: Callable[..., Any], accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """With automatic names, accelerate takes no path, and deletes the oldest checkpoints."""
    if accelerator.project_configuration.automatic_checkpoint_naming:
        return None
    return _save(stock, accelerator, *args, **kwargs)


def _nothing(*args: object, **kwargs: object) -> None:
    """In place of an upload."""


def _create_repo(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Scripts go on with the `repo_id` of the result."""
    from huggingface_hub import RepoUrl

    return RepoUrl(kwargs.get("repo_id") or next(one for one in args if isinstance(one, str)))


_save_file, _load = partial(_diverted, _to_file), partial(_diverted, _as_saved)
_save_own_file = partial(_diverted, _off_existing_file)
_PRETRAINED: dict[str, Wrapper] = {
    **dict.fromkeys(("from_pretrained", "load_adapter", "get_config_dict"), _load),
    **{"save_pretrained": _save, "to_json_file": _save_file, "push_to_hub": _nothing},
}
_OF_TRANSFORMERS = (
    "modeling_utils configuration_utils generation.configuration_utils tokenization_utils_base processing_utils "
    "feature_extraction_utils image_processing_base image_processing_utils video_processing_utils pipelines.base "
    "integrations.peft utils.hub models.auto.auto_factory models.auto.configuration_auto models.auto.tokenization_auto "
    "models.auto.processing_auto models.auto.image_processing_auto models.auto.feature_extraction_auto"
)
_OF_PEFT_AND_TRL = (
    "peft.peft_model peft.mixed_model peft.config peft.auto trl.models.modeling_base trl.models.modeling_value_head "
    "trl.experimental.ppo.modeling_value_head"
)
_OF_SENTENCE_TRANSFORMERS = "SentenceTransformer base.model sentence_transformer.model"
_HUB_WRITES = (
    "create_commit upload_file upload_folder upload_large_folder preupload_lfs_files create_branch create_tag "
    "delete_file delete_files delete_folder delete_branch delete_tag delete_repo move_repo super_squash_history "
    "update_repo_settings update_repo_visibility"
)
# By module: the names of its functions and of its classes' methods, each with its wrapper. A release may lack some.
_TABLE: dict[str, dict[str, Wrapper]] = {
    **{f"transformers.{name}": _PRETRAINED for name in _OF_TRANSFORMERS.split()},
    **dict.fromkeys(_OF_PEFT_AND_TRL.split(), _PRETRAINED),
    **{
        f"sentence_transformers.{name}": {"save": _save, "__init__": _load, "push_to_hub": _nothing}
        for name in _OF_SENTENCE_TRANSFORMERS.split()
    },
    "transformers.trainer": {"save_model": _save, "_save": _save, "train": _load, "push_to_hub": _nothing},
    "accelerate.accelerator": {"save_model": _save, "save_state": _save_state, "load_state": _load},
    "accelerate.utils.other": {"save": _save_file},
    "accelerate.utils.modeling": {"load_checkpoint_in_model": _load},
    "torch.serialization": {"save": _save_own_file, "load": _load},
    "torch": {"save": _save_own_file, "load": _load},
    "torch.utils.tensorboard.writer": {"__init__": partial(_diverted, _to_file)},
    "safetensors.torch": {"save_file": _save_own_file, "load_file": _load, "load_model": _load},
    "datasets.arrow_dataset": {"push_to_hub": _nothing},
    "datasets.dataset_dict": {"push_to_hub": _nothing},
    "huggingface_hub.hf_api": {"create_repo": _create_repo, **dict.fromkeys(_HUB_WRITES.split(), _nothing)},
}


def _patch(patcher: Patcher, module: ModuleType) -> None:
    classes = [one for one in vars(module).values() if type(one) is not ModuleType and _is_class_of(module, one)]
    for owner in (module, *classes):
        for name in _TABLE[module.__name__].keys() & vars(owner).keys():
            patcher.wrap(owner, name, _TABLE[module.__name__][name])


def _is_class_of(module: ModuleType, member: object) -> bool:
    return issubclass(type(member), type) and member.__module__ == module.__name__


HOOKS = tuple(Hook(module, _patch) for module in _TABLE)
