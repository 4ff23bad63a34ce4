"""Writes `compatfix.json`. These folders get uploaded, so it holds no path, host name, token or data."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import compatfix
from compatfix import runs
from compatfix.core import versions
from compatfix.record import NAME, RECORD, SCHEMA, reading
from compatfix.runtime import messages, models
from compatfix.runtime.protocols import Trainer
from compatfix.runtime.state import Facts, process


def is_wanted() -> bool:
    """Whether COMPATFIX_RECORD leaves it on."""
    return os.environ.get("COMPATFIX_RECORD", "").strip().lower() not in ("0", "false", "no", "off")


class History:
    """One trainer's runs: the parts before the latest as they were recorded, and the facts of the latest."""

    def __init__(self, earlier: list[dict[str, Any]], facts: Facts, resumed: bool) -> None:
        self.earlier, self.facts, self.resumed = earlier, facts, resumed
        self.first_step = 0
        self.written = False  # to the output folder

    def part(self, trainer: Trainer) -> dict[str, Any]:
        """The latest run's entry in `parts`."""
        arguments, facts = trainer.args, self.facts
        return {
            "compatfix": compatfix.__version__,
            "packages": {name: version for name, version in versions.installed().items() if version},
            "first_step": self.first_step,
            "last_step": int(trainer.state.global_step),
            "resumed": self.resumed,
            "applied": sorted(set(process.applied) - set(facts.aside)),
            "aside": sorted(facts.aside),
            "mended": sorted({*process.outside.acted, *facts.acted}),
            "warnings": [*process.outside.alarms, *facts.alarms],
            "architecture": type(models.unwrap(trainer.model)).__name__,
            "engine": facts.engine or None,
            "ranks": trainer.accelerator.num_processes,
            "gpus_in_process": arguments.n_gpu,
            "gradient_accumulation_steps": arguments.gradient_accumulation_steps,
            "loss": facts.loss or None,
        }

    def record(self, trainer: Trainer) -> dict[str, Any]:
        """The whole file."""
        parts = [*self.earlier, self.part(trainer)]
        return {
            "schema": SCHEMA,
            "compatfix": parts[-1]["compatfix"],
            "packages": parts[-1]["packages"],
            "mended": sorted({one for part in parts for one in part.get("mended", ())}),
            "warnings": list(dict.fromkeys(one for part in parts for one in part.get("warnings", ()))),
            "parts": parts,
        }


def start(run: runs.Run) -> None:
    """Subscribes to a run."""
    trainer = run.trainer
    if not is_wanted():
        return
    before = process.histories.get(trainer)
    if run.resumed_from:
        earlier = _parts_in(Path(run.resumed_from))
    else:  # a second train() goes on from the first one's weights, unless the model is made anew
        earlier = before.record(trainer)["parts"] if before and not trainer.model_init else []
        if earlier and earlier[-1]["first_step"] == earlier[-1]["last_step"] == 0:
            earlier.pop()  # it took no step, as when auto_find_batch_size tries again
    history = process.histories[trainer] = History(earlier, process.latest, bool(run.resumed_from))

    def on_train_begin(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        history.first_step = int(trainer.state.global_step)
        return stock(*args, **kwargs)

    def on_save(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # For a save_model of the user's own, and before other callbacks upload the checkpoint.
        output = Path(trainer.args.output_dir)
        if (checkpoint := output / f"checkpoint-{trainer.state.global_step}").is_dir():
            write(trainer, checkpoint)
            history.written = write(trainer, output)
        return stock(*args, **kwargs)

    def on_train_end(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if history.written:
            write(trainer, Path(trainer.args.output_dir))
        return stock(*args, **kwargs)

    for event in (on_train_begin, on_save, on_train_end):
        run.intercept(trainer.callback_handler, event.__name__, event)


def _parts_in(checkpoint: Path) -> list[dict[str, Any]]:
    """Without a readable record, one part of which nothing is known."""
    with suppress(OSError, compatfix.CompatfixError):
        return list(reading.read(checkpoint / NAME)["parts"])
    return [{"compatfix": None}]


def saving(
    stock: Callable[..., Any], trainer: Trainer, /, output_dir: str | None = None, *args: Any, **kwargs: Any
) -> Any:
    """Wraps `save_model`. The record comes first if that may push the folder to the Hub.

    Otherwise it comes last, and only into a folder: a `_save` of the user's own may make that itself, or write a file.
    """
    folder = output_dir or trainer.args.output_dir
    wanted, first = is_wanted() and folder, trainer.args.push_to_hub
    if wanted and first:
        write(trainer, Path(folder))
    result = stock(trainer, output_dir, *args, **kwargs)
    if wanted and not first and os.path.isdir(folder):
        write(trainer, Path(folder))
    return result


def write(trainer: Trainer, folder: Path) -> bool:
    """On the saving rank, replace the folder's record in one step. A failure is told, and ends nothing."""
    if not trainer.args.should_save:
        return False
    try:
        history = process.histories.get(trainer)
        if history is None and (folder / NAME).exists():
            return False  # this trainer has not trained, so an earlier run's record says more
        text = json.dumps((history or History([], Facts(), False)).record(trainer), indent=2) + "\n"
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".compatfix-") as scratch:
            Path(scratch, NAME).write_text(text, encoding="utf-8")
            os.replace(Path(scratch, NAME), folder / NAME)
    except Exception as error:
        messages.say_once(f"{NAME} could not be written ({RECORD}): {type(error).__name__}.", any_rank=True)
        return False
    return True
