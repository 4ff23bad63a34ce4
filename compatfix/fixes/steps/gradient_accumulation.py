"""An optimizer step does not have the gradient of the mean loss over its accumulation window.

Upstream's scaling changed about a dozen times. The mechanism in `scaling` does not depend on which one is installed.
"""

from compatfix.core.fix import Fix, issue
from compatfix.core.versions import Span
from compatfix.training import scaling

FIX = Fix(
    id=scaling.ACCUMULATION,
    severity="wrong-training",
    summary="With gradient accumulation, a step's gradient and logged loss are not those of the whole batch.",
    symptom="Loss and gradient norm are multiplied by the accumulation steps (on 4.46.0-4.48.0; for some classifiers "
    "on later 4.x too; for classifiers, masked and seq2seq models from 5.0; by the ranks as well), or the gradient "
    "is divided by them twice (5.2.0-5.5.3). In every release, some models weight micro-batches equally however "
    "many loss tokens each holds.",
    remedy="Each micro-batch is weighted by its number of loss tokens. A custom loss that is clearly a mean is divided "
    "by the accumulation steps. One whose scaling is unclear is left unchanged, with a warning; declare it with "
    "trainer.loss_is_scaled_for_ga.",
    upstream=issue(37766),
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["misscaled"], ["accumulation", "equal-weights"]],
    hooks=scaling.HOOKS,
    requires=("accumulation-window",),
    changes_numbers=True,
)
