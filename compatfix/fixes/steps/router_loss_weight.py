"""A router's auxiliary loss, a micro-batch mean, is added to a loss that is divided by the window's count."""

from compatfix.core.fix import Fix, issue
from compatfix.core.versions import Span
from compatfix.training import scaling

FIX = Fix(
    id=scaling.ROUTER,
    severity="wrong-training",
    summary="In mixture-of-experts models, the router loss is multiplied by the number of accumulation steps.",
    symptom="With output_router_logits=True, router_aux_loss_coef acts as if multiplied by the accumulation steps, "
    "and by the ranks with average_tokens_across_devices.",
    remedy="The router loss is averaged over the micro-batches of each optimizer step.",
    upstream=issue(48690),
    affects=({"transformers": Span("4.46.0")},),
    bites_if=[["router-loss", "accumulation"], ["router-loss", "several-ranks", "tokens-averaged"]],
    hooks=scaling.HOOKS,
    requires=(scaling.ACCUMULATION,),
    changes_numbers=True,
)
