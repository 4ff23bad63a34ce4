"""The parser of `trl.commands.cli_utils`."""

from __future__ import annotations

from typing import Any

import trl

from compatfix.core import messages
from compatfix.legacy.classes import earlier_defaults


class TrlParser(trl.TrlParser):
    """Unlike today's, it lets a dataclass have a field `config`, and only warns of flags that it does not know."""

    def __init__(self, parsers: Any, ignore_extra_args: bool = False) -> None:
        super(trl.TrlParser, self).__init__(parsers)
        for cls in self.dataclass_types:  # a script that imports this parser is as old as that keyword
            self.set_defaults(**earlier_defaults(cls, ["evaluation_strategy"], given=()))

    def parse_args_and_config(self, return_remaining_strings: bool = False) -> list[Any]:
        """The dataclasses, from the command line and the file of `--config`."""
        *parsed, unknown = super().parse_args_and_config(return_remaining_strings=True)
        flags = [word for word in unknown if word.startswith("--")]  # a value could be a secret
        if flags and not return_remaining_strings:
            messages.say_once(f"TrlParser ignores {', '.join(flags)}.")
        by_class = {type(one).__name__: one for one in parsed}
        script = by_class.get("SftScriptArguments") or by_class.get("DpoScriptArguments")
        if script and "TrainingArguments" in by_class:
            reentrant = script.gradient_checkpointing_use_reentrant
            by_class["TrainingArguments"].gradient_checkpointing_kwargs = {"use_reentrant": reentrant}
        return [*parsed, unknown] if return_remaining_strings else parsed
