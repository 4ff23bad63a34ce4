"""An optimizer step does not have the gradient of the mean loss over its accumulation window.

Upstream's scaling changed about a dozen times. The mechanism in `scaling` does not depend on which one is installed.
"""

from compatfix import scaling
from compatfix.core.record import Fix, issue
from compatfix.core.versions import Span

FIX = Fix(
    id=scaling.ACCUMULATION,
    severity="wrong-training",
    summary="With gradient accumulation, a step's gradient and logged loss are not those of the whole batch.",
    symptom="Loss and gradient norm are multiplied by the accumulation steps (4.46.0-4.48.0, and classifiers, "
    "masked and seq2seq models from 5.0; by the ranks as well), or the gradient is divided by them twice "
    "(5.2.0-5.5.3). In every release, some models weigh micro-batches equally however many targets each holds.",
    remedy="Each micro-batch adds its share of the window's mean. A loss of your own that is plainly a mean "
    "is divided by the steps. One whose scaling cannot be told is left as released, with a warning; "
    "trainer.loss_is_scaled_for_ga settles it.",
    upstream=issue(37766),
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["misscaled"], ["accumulation", "equal-weights"]],
    hooks=scaling.HOOKS,
    requires=("accumulation-window",),
    changes_numbers=True,
)
