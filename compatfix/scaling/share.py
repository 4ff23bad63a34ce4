"""What a micro-batch's loss should be, so that a step has the gradient of its window's mean."""

from __future__ import annotations

from typing import Any

import torch

from compatfix.runtime import functions, messages
from compatfix.scaling import ACCUMULATION, COUNT, ROUTER, TOKEN_COUNT, graph
from compatfix.scaling.books import Books
from compatfix.scaling.reading import COUNTED, MEAN, SUM, Reading
from compatfix.scaling.window import BATCHES, ROWS, Share, Targets, beside


def recounted(books: Books, reading: Reading) -> Reading:
    """Upstream's loss as if it had been divided by the number of targets that it scores."""
    window, targets = books.window, reading.targets
    if TOKEN_COUNT not in books.parts or window is None or targets is None:
        return reading
    if not window.count_is_stock or targets is window.counts or not window.has(targets):
        return reading
    ratio = beside(reading.loss, window.recount(targets))
    if reading.main is None:
        return Reading(reading.loss * ratio, COUNTED, targets, reading.ranks)
    main = beside(reading.loss, reading.main)
    return Reading(reading.loss + main * ((ratio - 1) * reading.ranks), COUNTED, targets, reading.ranks, main * ratio)


def of_evaluation(books: Books, reading: Reading) -> Any:
    """An evaluation batch's loss, without the factor for the ranks on any part that was not counted over them."""
    if reading.ranks == 1:
        return reading.loss
    if reading.kind == COUNTED:
        if reading.main is None:
            return reading.loss
        return reading.loss / reading.ranks + beside(reading.loss, reading.main) * (reading.ranks - 1)
    owner, window = books.owner, books.window
    plain = reading.kind in (MEAN, SUM) or owner.scaled is False or window is None
    return reading.loss / reading.ranks if plain else reading.loss


def of_training(books: Books, loss: Any) -> Share | None:
    """The micro-batch's share of the window's loss, or None to leave it as the release treats it."""
    if not isinstance(loss, torch.Tensor):
        return None
    owner, window = books.owner, books.window
    reading = books.reading if books.reading is not None and books.reading.is_of(loss) else None
    kind = reading and reading.kind
    if reading and ACCUMULATION in books.parts and not owner.has_loss_func and owner.scaled is None:
        if kind == MEAN:
            return _of_mean(books, loss / reading.ranks if reading.ranks > 1 else loss, reading.targets)
        if kind == COUNTED:
            return _of_counted(books, reading)
    ranks = reading.ranks if reading else 1
    count = window.count if window else None
    factors = None if kind in (COUNTED, MEAN, SUM) else graph.count_factors(loss, count, owner.literals)
    if kind != COUNTED and (factors or owner.has_loss_func or owner.scaled):
        books.note_user_count()
    if ACCUMULATION not in books.parts:
        return None

    if owner.scaled is False:
        mean = loss / ranks if ranks > 1 and kind != COUNTED else loss
        return _of_mean(books, mean, reading.targets if reading and kind == MEAN else ROWS)
    if owner.scaled or owner.has_loss_func:
        if books.running and functions.reads(type(books.trainer).compute_loss, COUNT):
            messages.say_once(f"this release has no {COUNT} for {owner.name} to scale by, so it is taken as a mean.")
            return None
        if reading and owner.has_loss_func and count is not None:
            return Share(loss * (books.ranks / ranks))
        return Share(loss)
    if kind == SUM:
        return None
    if owner.known and owner.known.divides_by_count and count is not None:
        return Share(loss)
    if owner.opted_out or owner.known:
        return _of_mean(books, loss / ranks if ranks > 1 else loss, ROWS)
    if factors:
        # Only the bare quotient surely lacks the factor for the ranks; and only the stock count is surely over them.
        lacks_ranks = factors == {1.0} and window is not None and window.count_is_stock
        if books.ranks > 1 and ranks == 1 and None in factors and books.reading is None:
            messages.say_once(
                f"{owner.name} divides by the count of all ranks, and compatfix cannot tell whether it also multiplies "
                "by their number, as it must. It is left so; `trainer.loss_is_scaled_for_ga = True` confirms that."
            )
        return Share(loss * books.ranks if lacks_ranks and books.ranks > 1 else loss)
    if books.old_style or (books.running and books.running.mended):
        return _of_mean(books, loss / ranks if ranks > 1 else loss, BATCHES)
    if window and (books.trainer.args.gradient_accumulation_steps > 1 or books.ranks > 1):
        messages.say_once(
            f"cannot tell whether {owner.name} returns one micro-batch's mean or is already scaled for gradient "
            "accumulation, so it is left as this release treats it. Set `trainer.loss_is_scaled_for_ga = False` if it "
            "is a plain mean, or True if it is divided by num_items_in_batch or the accumulation steps."
        )
    return None


def _of_mean(books: Books, mean: Any, targets: Targets | None) -> Share | None:
    window = books.running or books.window
    return window.share(mean, targets or ROWS) if window else None


def _of_counted(books: Books, reading: Reading) -> Share | None:
    window, loss = books.window, reading.loss
    if window is None:
        return None
    if reading.main is not None and ROUTER in books.parts:
        main = beside(loss, reading.main)
        loss = main * books.ranks + window.share(loss / reading.ranks - main, ROWS).loss
    elif window.count_is_stock and reading.ranks != books.ranks:
        loss = loss * (books.ranks / reading.ranks)
    return Share(loss, window.has_no_count)
