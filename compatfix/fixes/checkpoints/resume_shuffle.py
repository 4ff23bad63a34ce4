"""Length grouping, the plain random sampler and many collators draw from the global random state. Where they do,
rng_state.pth gets what `loader_state` has noted, and a resume in the middle of an epoch draws the same again.
"""

from __future__ import annotations

from compatfix.core import gate
from compatfix.core.fix import Fix
from compatfix.core.versions import Span
from compatfix.training import resuming
from compatfix.training.resuming import loader_state, shuffle

FIX = Fix(
    id=resuming.SHUFFLE,
    severity="wrong-training",
    summary="A resume in the middle of an epoch changes the data's random choices, such as the order under length "
    "grouping or the tokens that DataCollatorForLanguageModeling masks.",
    symptom="No message is printed. In the resumed epoch some examples are seen twice and others never, or the "
    "collator's random choices are not those of an uninterrupted run.",
    remedy="rng_state.pth also stores the random states that produced the order and the next batch. An uninterrupted "
    "run does not change.",
    upstream="https://github.com/huggingface/accelerate/issues/2823",
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["resumed-within-later-epoch", "global-shuffle"], ["resumed", "random-data"]],
    hooks=(
        gate.around("transformers.trainer:Trainer._save_rng_state", shuffle.save_rng_state, takes=("output_dir",)),
        *resuming.HOOKS,
        loader_state.HOOK,
    ),
    changes_numbers=True,
    only_if="you group by length or turn use_seedable_sampler off, or the collator or dataset uses random numbers",
)
