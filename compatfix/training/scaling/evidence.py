"""What loss is this? The plain facts that a plan is made from, out of one observed call of `compute_loss`.

Where the loss's graph cannot be read, as when it is compiled, code that mentions `num_items_in_batch` counts as using
it. If an override replaces the batch's labels, a library's mean is weighted by examples and the count stays
upstream's.
"""

from __future__ import annotations

from typing import Any

from compatfix.core import code, functions
from compatfix.core.protocols import Tensor
from compatfix.training.runs.batches import is_tensor
from compatfix.training.scaling import COUNT, library_loss, observer, own_mean
from compatfix.training.scaling.observer import Sighting
from compatfix.training.scaling.owners import Owners
from compatfix.training.scaling.plan import COUNTED, LEFT, MEAN, UNDECLARED, LossFacts, decide
from compatfix.training.scaling.scaler import Scaler
from compatfix.training.scaling.window import LABELS, PRESHIFTED, SHIFTED

UNEXPECTED = "this release's compute_loss changes it in a way that compatfix has not seen"


def gather(scaler: Scaler, loss: Tensor, seen: list[Sighting], count: Any, labels: Tensor) -> LossFacts:
    """`labels` are those that `compute_loss` got, if they are the window's own."""
    trainer, owners, quirks, batch = scaler.trainer, scaler.owners, scaler.quirks, scaler.window.batch
    setting, last = quirks.setting(trainer, count), observer.find(seen, loss)
    made = last and last.source
    found = made and library_loss.read(loss, made, batch if labels is not None and made.labels is labels else None)
    counts = [count, *([made.given] if made and found and found.kind == COUNTED else [])]
    if made and found and found.kind == COUNTED and not owners.library_model and made.calls:
        counts[1:] = [call.given for call in made.calls]
    shifts = getattr(trainer, "_loss_shifts_labels", None)  # from 5.10
    by_func = callable(owners.loss_func) and last is not None and last.through_trainer
    facts = LossFacts(
        parts=scaler.parts,
        ranks=scaler.ranks,
        counted=count is not None,
        stock_count=scaler.count_is_stock and all(map(scaler.is_windows_count, counts)),
        count_is_of=None if not quirks.multiplies_by_gpus else SHIFTED if shifts else LABELS,
        count_is_divided=scaler.engine.sharing > 1 or setting.gpus > 1,
        multiplier=scaler.multiplier(last),
        # 4.46.2 to 4.47.1 divide only the log, so a loss that is divided by hand has the right gradient there.
        takes_as_mean=quirks.is_mean(setting) and (quirks.divides_gradient or not quirks.draws_windows),
        scaled=owners.scaled,
        declared=owners.declared,
        declared_targets=scaler.declared_targets(batch),
        known=_known(owners),
        opted_out=owners.opted_out,
        loss_func=owners.loss_func is not None,
        old_signature=scaler.old_signature or (quirks.drops_count and not functions.takes(owners.compute_loss, COUNT)),
        library=found,
        separable=scaler.engine.replicas == 1 and last is not None and len(last.calls) == 1,
        adalora=owners.adalora,
        by_func=by_func,
        through_trainer=any(one.through_trainer for one in seen),
        uses_count=_reads_count(owners.loss_func) if by_func else _uses_count(owners, seen),
        lacks_count=not quirks.draws_windows and code.reads(owners.compute_loss, COUNT),
        cannot_count=last is not None and not (made and made.smoothing is not None) and not _can_count(owners, last),
        obstacle="" if last is None or scaler.is_as_expected(last) else UNEXPECTED,
    )
    if batch.shift_labels is not None:
        facts = facts._replace(count_is_of=PRESHIFTED if found is None and shifts is not None else None)
    if (facts.uses_count or by_func) and scaler.count_is_stock and count is not None and len(scaler.window.batches) > 1:
        ignored = own_mean.ignores_the_count(loss, _number(count), setting.steps, scaler.ranks, facts.multiplier)
        facts = facts._replace(ignores_count=ignored)
    # TRL's SFTTrainer computes its loss itself, so an override that hands it back is known only by the division.
    if owners.extends_counted and count is not None and own_mean.is_divided_by(loss, _number(count)):
        facts = facts._replace(known=COUNTED)
    if facts.uses_count or not (by_func or decide(facts)[:2] == (LEFT, UNDECLARED)):
        return facts
    sizes = {setting.steps, len(scaler.window.batches)}
    return facts._replace(plain_mean=own_mean.is_plain(loss, trainer, owners, sizes, facts.multiplier))


def _number(count: Any) -> float:
    """Under DataParallel the count has a row for each GPU."""
    return float(count.flatten()[0] if is_tensor(count) else count)


def _known(owners: Owners) -> str:
    if owners.known:
        return COUNTED if owners.known.divides_by_count else MEAN
    return MEAN if owners.opted_out and owners.library_trainer else ""


def _reads_count(loss_func: Any) -> bool:
    """For a function, a module or any other callable. Upstream gives it the count by keyword."""
    if functions.innermost(loss_func) is None:
        loss_func = getattr(loss_func, "forward", type(loss_func).__call__)
    return code.reads(loss_func, COUNT, through_keywords=True)


def _can_count(owners: Owners, last: Sighting) -> bool:
    """Whether the count can have reached the model's loss."""
    forward, module = owners.model.forward, owners.model._modules.get("loss_function")
    if not functions.takes_any_keyword(forward) and COUNT not in functions.names(forward):
        return False
    if module is None or not functions.is_upstream(forward):
        return True
    if any(library_loss.uses_count(call) is not None for call in last.calls):
        return True  # the assigned module does not fit, so the stock loss ran
    return last.given is not None and code.reads(module.forward, COUNT, through_keywords=True)


def _uses_count(owners: Owners, seen: list[Sighting]) -> bool:
    """An override that hands the count on does not use it by that. The code that it reached may."""
    given = [one for one in seen if one.given is not None]
    if any(library_loss.uses_count(call) for one in given for call in one.calls):
        return True
    if any(one.source and one.source.smoothing is not None and one.source.given is not None for one in given):
        return True
    if given:
        return any(code.reads(function, COUNT) for function in owners.model_code())
    return owners.overridden and code.reads(owners.compute_loss, COUNT)
