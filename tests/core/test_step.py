"""The plan, the quirks and the window, on plain values."""

from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from compatfix.core.releases import RELEASES
from compatfix.training.scaling import ACCUMULATION, PARTS, ROUTER, TOKEN_COUNT, quirks
from compatfix.training.scaling.plan import COUNTED, INFERRED, LEFT, MEAN, SCALED, LibraryLoss, LossFacts, agree, decide
from compatfix.training.scaling.quirks import Setting
from compatfix.training.scaling.window import BATCHES, LABELS, ROWS, SHIFTED, Window

GIVEN = LossFacts(counted=True, stock_count=True)
CAUSAL, MASKED = LibraryLoss(COUNTED, SHIFTED), LibraryLoss(MEAN, LABELS)


def without(fix_id):
    return frozenset(PARTS) - {fix_id}


@pytest.mark.parametrize(
    ("facts", "kind", "targets", "factor"),
    [
        ({"library": MASKED}, MEAN, LABELS, 1),
        ({"library": MASKED, "ranks": 2, "multiplier": 2}, MEAN, LABELS, 0.5),
        ({"library": LibraryLoss(MEAN)}, MEAN, ROWS, 1),
        ({"library": MASKED, "parts": without(ACCUMULATION)}, LEFT, None, 1),
        ({"library": MASKED, "scaled": True, "declared": True}, SCALED, None, 1),
        ({"library": MASKED, "obstacle": "a reason"}, LEFT, None, 1),
        ({"library": CAUSAL}, COUNTED, SHIFTED, 1),
        ({"library": CAUSAL, "count_is_of": SHIFTED}, COUNTED, None, 1),
        ({"library": CAUSAL, "stock_count": False}, COUNTED, None, 1),
        ({"library": CAUSAL, "parts": without(TOKEN_COUNT)}, COUNTED, None, 1),
        ({"library": CAUSAL, "ranks": 2}, COUNTED, SHIFTED, 2),
        ({"library": CAUSAL, "count_is_of": SHIFTED, "count_is_divided": True, "multiplier": 2}, COUNTED, SHIFTED, 0.5),
        ({}, LEFT, None, 1),
        ({"plain_mean": True}, MEAN, BATCHES, 1),
        ({"plain_mean": True, "declared": True}, SCALED, None, 1),
        ({"plain_mean": True, "loss_func": True}, SCALED, None, 1),
        ({"plain_mean": True, "loss_func": True, "by_func": True, "multiplier": 2}, MEAN, BATCHES, 0.5),
        ({"uses_count": True}, SCALED, None, 1),
        ({"declared": False}, MEAN, ROWS, 1),
        ({"declared": False, "declared_targets": SHIFTED}, MEAN, SHIFTED, 1),
        ({"declared": True, "lacks_count": True}, LEFT, None, 1),
        ({"known": MEAN}, MEAN, ROWS, 1),
        ({"old_signature": True}, MEAN, BATCHES, 1),
    ],
)
def test_decide(facts, kind, targets, factor):
    plan = decide(GIVEN._replace(**facts))
    assert (plan.kind, plan.targets, plan.factor) == (kind, targets, factor)


def test_what_a_model_adds_weighs_its_rows_only_if_it_can_be_told_apart():
    routed = GIVEN._replace(library=CAUSAL._replace(added=True), separable=True)
    assert decide(routed).totals == [SHIFTED, ROWS]
    assert not any(
        decide(routed._replace(**one)).added_factor for one in ({"separable": 0}, {"parts": without(ROUTER)})
    )


FLAGS = [name for name, value in LossFacts()._asdict().items() if value is False]


@given(st.sets(st.sampled_from(FLAGS)))
def test_an_undeclared_loss_is_never_weighted_by_its_data(flags):
    assert decide(LossFacts(**dict.fromkeys(flags, True))).targets in (None, BATCHES)


def test_ranks_agree():
    library, own = GIVEN._replace(library=MASKED, plain_mean=True), GIVEN._replace(plain_mean=True)
    assert agree([library, library]).targets == LABELS
    assert agree([library, own]).why == INFERRED
    assert agree([own, GIVEN]).kind == agree([]).kind == LEFT


@pytest.mark.parametrize(
    ("release", "changed", "scales"),
    [
        ("4.45.2", {}, (1, 0.25)),
        ("4.46.1", {}, (4, 1)),
        ("4.46.2", {"counted": False}, (1, 0.25)),
        ("4.48.0", {"counted": False}, (0.25, 0.25)),
        ("4.48.0", {"accepts": False}, (1, 1)),
        ("4.48.1", {"accepts": False}, (0.25, 0.25)),
        ("4.52.4", {"counted": False}, (1, 1)),
        ("4.53.0", {"counted": False}, (0.25, 0.25)),
        ("4.55.0", {"counted": False}, (0.5, 0.5)),
        ("5.18.0", {"declared": False}, (1, 1)),
        ("5.19.0", {"declared": False}, (0.5, 0.5)),
    ],
)
def test_what_a_release_multiplies_a_loss_by(release, changed, scales):
    assert quirks.of(release).scales(Setting(4, 2, accepts=True, counted=True)._replace(**changed)) == scales


def test_the_multiplier_for_ranks_and_gpus():
    ranks, gpus = (Setting(accepts=True, counted=True, averages=True, **one) for one in ({"processes": 8}, {"gpus": 2}))
    found = [[quirks.of(one).multiplier(each) for each in (ranks, gpus)] for one in ("4.46.1", "4.46.2", "4.57.0")]
    assert found == [[1, 1], [8, 1], [8, 2]]
    assert quirks.of("5.19.0").multiplier(ranks._replace(tensor_ranks=2)) == 4
    assert quirks.of("5.19.0").multiplier(ranks._replace(averages=False)) == 1


def test_the_quirks_are_of_real_releases_in_order_and_link_upstream():
    places = [RELEASES["transformers"].index(since) for since, _, _ in quirks.CHANGES]
    assert places == sorted(places) and all("github.com/huggingface" in link for _, link, _ in quirks.CHANGES)


def weights(window, targets, ranks=1):
    return [window.advance(batch) or window.weight(targets, ranks).value for batch in window.batches]


def rows(*sizes):
    return [[{}] * size for size in sizes]


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6))
def test_a_windows_weights_are_its_parts_of_the_whole(sizes):
    assert weights(Window(rows(*sizes)), ROWS) == [float(Fraction(size, sum(sizes))) for size in sizes]


def test_without_labels_rows_weigh_and_without_rows_batches_do():
    assert weights(Window(rows(1, 3)), LABELS) == [0.25, 0.75]
    assert weights(Window([*rows(3), "no rows"]), LABELS) == [0.5, 0.5]


def test_a_total_over_ranks_is_gathered_once_and_undoes_their_average():
    window, asked = Window(rows(1, 3), count=8), []
    for _ in range(2):
        window.gather([ROWS, ROWS], lambda own: asked.append(own) or [own[0] + 12])
    assert asked == [[4]] and weights(window, ROWS, ranks=2) == [0.125, 0.375]
    assert (window.recount(ROWS).value, window.recount(LABELS).value) == (0.5, 1)


def test_a_rank_whose_counting_fails_still_takes_part():
    window, asked = Window(rows(1)), []
    window.batches[0].size = lambda targets: 1 / 0
    with pytest.raises(ZeroDivisionError):
        window.gather([ROWS], lambda own: asked.append(own) or own)
    assert asked == [[0]]
