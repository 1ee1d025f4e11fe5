"""The stored statistics and the algebra on them, against dense references."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from nhlora_hf import NHLoraConfig
from nhlora_hf.heads.base import HeadSettings
from nhlora_hf.heads.drift import Drift
from nhlora_hf.heads.lda import WhitenedHead
from nhlora_hf.heads.statistics import ClassStatistics, Fold
from nhlora_hf.learning import lowrank
from nhlora_hf.learning.input_statistics import input_distance, input_statistics_of
from nhlora_hf.learning.planners.paper.network import History, HorizonPlanner, state_width
from nhlora_hf.learning.planners.paper.planner import decide

CPU = torch.device("cpu")


@pytest.fixture(params=range(3), autouse=True)
def seed(request):
    torch.manual_seed(request.param)


def clusters(classes, each, width, apart=2.0):
    rows = torch.arange(classes).repeat(each)
    return apart * torch.randn(classes, width)[rows] + torch.randn(len(rows), width), rows


def moments_of(features, rows):
    statistics = ClassStatistics.empty(int(rows.max()) + 1, features.shape[1], CPU)
    for part in torch.randperm(len(rows)).split(17):
        statistics.add(features[part], rows[part])
    return statistics


def dense(update):
    return torch.cat([(b @ a).flatten() for a, b in update])


def test_moments_in_batches_equal_numpys_pooled_covariance():
    features, rows = clusters(4, 25, 6)
    statistics, groups = moments_of(features, rows), [features[rows == row].numpy() for row in range(4)]
    np.testing.assert_allclose(statistics.means, [group.mean(axis=0) for group in groups], atol=1e-5)
    np.testing.assert_allclose(
        statistics.covariance(), np.mean([np.cov(group.T) for group in groups], axis=0), atol=1e-4
    )


def test_taking_samples_out_undoes_adding_them():
    features, rows = clusters(4, 25, 6)
    statistics = Fold(moments_of(features, rows), features[:30], rows[:30]).others()
    torch.testing.assert_close(vars(statistics), vars(moments_of(features[30:], rows[30:])), atol=1e-3, rtol=1e-4)


def test_merged_spreads_equal_the_spread_of_all_images():
    (first, rows), (second, others) = clusters(3, 10, 5), clusters(2, 20, 5)
    merged = input_statistics_of(first[:, None], rows)[0].merged(input_statistics_of(second[:, None], others)[0])
    both = torch.cat([first, second])
    torch.testing.assert_close((merged.mean, merged.variance), (both.mean(dim=0), both.var(dim=0, correction=0)))


@pytest.mark.parametrize(("classes", "each"), [(1, 30), (2, 3), (10, 30)])
def test_few_classes_or_images_do_not_pass_for_a_new_domain(classes, each):
    def spread(classes, each, shift=0.0):
        features, rows = clusters(classes, each, 2000, apart=0.7)
        return input_statistics_of(features[:, None] + shift, rows)[0]

    slot = spread(20, 20)
    assert (
        input_distance(spread(classes, each), slot)
        < 0.15
        < 0.5
        < input_distance(spread(classes, each, shift=1.0), slot)
    )


def test_algebra_on_factors_equals_the_dense_products():
    first, second = ([(torch.randn(rank, 7), torch.randn(9, rank)) for _ in range(2)] for rank in (2, 3))
    torch.testing.assert_close(dense(lowrank.add(first, second, (0.5, -2))), 0.5 * dense(first) - 2 * dense(second))
    expected = float(F.cosine_similarity(dense(first), dense(second), dim=0))
    assert lowrank.cosine(first, second) == pytest.approx(expected, abs=1e-5)
    u, values, vh = torch.linalg.svd(second[0][1] @ second[0][0])
    best = (u[:, :2] * values[:2]) @ vh[:2]
    torch.testing.assert_close(dense(lowrank.truncate(second[:1], 2)), best.flatten(), atol=1e-4, rtol=0)
    assert lowrank.effective_rank(torch.tensor([2.0, 2.0, 2.0, 0.0])) == pytest.approx(3)


def test_the_head_is_the_whitened_cosine_when_classes_are_of_one_size():
    features, rows = clusters(5, 40, 12)
    features = features @ torch.randn(12, 12)
    statistics, head = moments_of(features, rows), WhitenedHead(HeadSettings(12, 0, 0.3, None, 0.0), 0)
    head.fit(statistics, 1.0)
    covariance = statistics.covariance().double()
    variances, directions = torch.linalg.eigh(covariance + 0.3 * covariance.diagonal().mean() * torch.eye(12))
    images, means = (
        F.normalize((points - statistics.means.mean(dim=0)).double() @ directions / variances.sqrt(), dim=1)
        for points in (features, statistics.means)
    )
    ratio = head.cosines(features).double().norm() / (images @ means.T).norm()  # one factor for all, which scale undoes
    torch.testing.assert_close(head.cosines(features).double(), ratio * images @ means.T, atol=1e-3, rtol=0)


def test_large_classes_do_not_swamp_small_ones():
    features, rows = clusters(8, 300, 200, apart=0.35)
    taught = torch.arange(len(rows)) < torch.where(rows < 4, 8 * 200, 8 * 5)
    head = WhitenedHead(HeadSettings(200, 0, 0.3, None, 0.0), 0)
    head.fit(moments_of(features[taught], rows[taught]), 1.0)
    answers = head.cosines(features[1600:]).argmax(dim=1)
    assert float((answers >= 4).float().mean()) > 0.42


def test_drift_moves_each_class_by_its_exposure():
    old, rows = clusters(3, 50, 6)
    mapping, statistics = torch.eye(6) + 0.1 * torch.randn(6, 6), moments_of(old, rows)
    before, current = copy.deepcopy(statistics), torch.randn(5000, 6)
    drift = Drift(statistics, 6)
    drift.add(current, current @ mapping)
    assert drift.compensate(torch.tensor([1.0, 0.5, 0.0])) == pytest.approx(0, abs=0.01)
    moved = before.means.lerp(before.means @ mapping, torch.tensor([[1.0], [0.5], [0.0]]))
    torch.testing.assert_close(statistics.means, moved, atol=1e-3, rtol=0)
    half = (torch.eye(6) + mapping) / 2
    change = current @ mapping - current
    doubt = 2 * 0.5 * torch.einsum("ni,nj->ij", change, change) / 5000
    expected = moments_of(old @ half, rows).covariance() + doubt
    torch.testing.assert_close(statistics.covariance(), expected, atol=1e-3, rtol=0)


def test_the_planner_starts_at_its_priors_reads_history_and_stays_within_one_logit():
    planner, state, priors = HorizonPlanner(2), torch.randn(state_width(2)), torch.randn(2, 5)
    history = History.empty(2).extended(torch.randn_like(state), torch.rand(4), priors, torch.ones(2, 5))
    torch.testing.assert_close(planner.signals(state, priors, history), priors.sigmoid())
    for _ in range(3):
        planner.learn_from(history)
    correction = planner.signals(state, priors, history).logit() - priors
    assert 0 < correction.min() <= correction.max() <= 1 + 1e-4
    assert not torch.equal(planner.signals(state, priors, history), planner.signals(state, priors, History.empty(2)))


def test_the_rank_budget_follows_equation_21_and_never_passes_the_limit():
    config = NHLoraConfig(r_min=4, r_max=16)
    assert decide(config, [0.9, 0.1, 0.5, 0, 0.5], 0, [8], False).new_ranks == 10 - 8
    assert decide(config, [0.9, 0.1, 1.0, 0, 0.5], 0, [16], False).new_ranks == 0


@pytest.mark.parametrize(("unlabeled", "rounds"), [(200, 1), (20_000, 1), (20_000, 30)])
def test_old_classes_hold_however_many_unlabeled_images_are_discounted(unlabeled, rounds):
    width, rows = 64, torch.arange(20).repeat(10)
    centres, spread = 0.6 * torch.randn(20, width), torch.logspace(0.5, -0.5, width)
    statistics, shift = ClassStatistics.empty(20, width, torch.device("cpu")), 3 * torch.randn(width)
    statistics.add(centres[rows] + spread * torch.randn(200, width), rows)
    answers = rows.repeat(10)
    unseen = centres[answers] + spread * torch.randn(2000, width)

    def accuracy(features):
        head = WhitenedHead(HeadSettings(width, 0, 1.2, None, 0.0), 0)
        head.fit(statistics, 1.0)
        return float((head.cosines(features).argmax(dim=1) == answers).float().mean())

    old, new = accuracy(unseen), accuracy(unseen + shift)
    for _ in range(rounds):
        statistics.discount(shift, unlabeled, width)
    assert accuracy(unseen) >= old - 0.02 and accuracy(unseen + shift) > new + 0.1


def test_a_class_with_images_of_its_own_moves_as_they_did_and_is_doubted_less():
    old, rows = clusters(2, 50, 6)
    shift, spreads = torch.tensor([1.0, -2.0, 0.5, 0.0, 0.0, 0.0]), []
    for by_class in (None, rows):
        statistics = moments_of(old, rows)
        drift = Drift(statistics, 2, adapted=3)
        drift.add(old, old + shift * (rows == 0)[:, None], by_class)
        drift.compensate(torch.tensor([0.3, 1.0]))
        spreads.append(float(statistics.scatter.trace()))
    torch.testing.assert_close(statistics.means, moments_of(old, rows).means + torch.stack([shift, 0 * shift]))
    assert spreads[1] < spreads[0]


def test_a_few_images_that_moved_alone_move_their_class_by_a_quarter_of_that():
    old, rows = clusters(2, 50, 6)
    few, shift = old[rows == 0][:5], torch.tensor([1.0, -2.0, 0.5, 0.0, 0.0, 0.0])
    statistics = moments_of(old, rows)
    drift = Drift(statistics, 2, adapted=3)
    drift.add(few, few + shift, torch.zeros(5, dtype=torch.long))
    drift.compensate(torch.zeros(2))  # the map forecasts no move
    share = 5 / (5 + 13.5)  # against nine tenths of fifteen images
    torch.testing.assert_close(statistics.means, moments_of(old, rows).means + torch.stack([share * shift, 0 * shift]))
