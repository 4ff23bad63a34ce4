"""The count that Trainer hands out with a window, where it is replaced before any loss has been seen."""

from __future__ import annotations

from compatfix.runtime import messages
from compatfix.scaling import ACCUMULATION, TOKEN_COUNT
from compatfix.scaling.plan import Setting, declared_targets
from compatfix.scaling.window import LABELS, PRESHIFTED, SHIFTED, Window

EVERY_KIND = (LABELS, SHIFTED, PRESHIFTED)


def may_replace(setting: Setting) -> bool:
    """Whether `replace` can act in this run. It depends on no data, so every rank then gathers alike."""
    if setting.engine.replicas > 1:
        return False
    declared = setting.owners.shifts is not None or setting.quirks.always_shifts_count
    return (declared and TOKEN_COUNT in setting.parts) or _withholds(setting)


def _withholds(setting: Setting) -> bool:
    """4.46.2, 4.47.0 and 4.48.0 count nothing for a compute_loss_func unless the model takes a count too."""
    wanted = setting.owners.loss_func is not None and ACCUMULATION in setting.parts
    return wanted and setting.quirks.counts_only_for_model and not setting.trainer.model_accepts_loss_kwargs


def replace(setting: Setting, window: Window) -> None:
    """Count what a declaration says is scored, and what the release withholds or cannot shift."""
    batch = window.batches[0]
    if batch.labels is None or (window.count is None and not _withholds(setting)):
        return
    targets = declared_targets(setting.owners, batch) if TOKEN_COUNT in setting.parts else None
    if targets is None and (window.count is None or (setting.quirks.always_shifts_count and batch.labels.dim() == 1)):
        targets = LABELS
    if targets is not None and window.has(targets):
        total, sharing = window.total(targets), setting.engine.sharing if setting.ranks > 1 else 1
        messages.acted(ACCUMULATION if window.count is None else TOKEN_COUNT)
        window.count = total if sharing == 1 else total // sharing
