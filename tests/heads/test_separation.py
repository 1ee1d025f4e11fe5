"""The weights of the groups of features, and the small LDA that they rest on."""

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from nhlora_hf.heads.separation import discriminant, group_gain
from nhlora_hf.heads.statistics import ClassStatistics

WIDTH = 12
GROUPS = ("whole", "centre", "centre", "salient")


def statistics_of(features, rows):
    statistics = ClassStatistics.empty(int(rows.max()) + 1, features.shape[1], torch.device("cpu"))
    statistics.add(features, rows)
    return statistics


def drawn(seed, signals, each=30):
    torch.manual_seed(seed)
    rows, apart = torch.arange(6).repeat(each), torch.tensor(signals).repeat_interleave(WIDTH)
    return (apart * torch.randn(6, len(apart)))[rows] + torch.randn(len(rows), len(apart)), rows


def test_without_shrinkage_the_rows_are_those_of_scikit_learn():
    features, rows = drawn(0, [1.0])
    theirs = LinearDiscriminantAnalysis().fit(features.double(), rows).coef_
    np.testing.assert_allclose(discriminant(statistics_of(features, rows), 1e-6).rows, theirs, rtol=0.05, atol=0.01)


@pytest.mark.parametrize(("seed", "telling"), list(enumerate([[0], [1], [2, 3], [4]])))
def test_the_group_that_separates_the_classes_gets_the_variance(seed, telling):
    features, rows = drawn(seed, [0.8 if vector in telling else 0.05 for vector in range(5)])
    statistics = statistics_of(features, rows)
    variances = (statistics.variance() * group_gain(statistics, WIDTH, GROUPS, 1.2) ** 2).view(5, -1).sum(dim=1)
    others = [vector for vector in range(5) if vector not in telling]
    assert 15 < variances[telling].min() / variances[others].max() < 40  # the floor leaves the others a thirtieth


def test_the_units_of_a_vector_do_not_matter():
    features, rows = drawn(0, [0.5, 0.2, 0.3, 0.1, 0.4])
    units = torch.tensor([1, 30, 0.02, 7, 1000.0]).repeat_interleave(WIDTH)
    plain, scaled = (group_gain(statistics_of(own, rows), WIDTH, GROUPS, 1.2) for own in (features, features * units))
    torch.testing.assert_close(scaled * units, plain, rtol=1e-3, atol=0)


@pytest.mark.parametrize(("classes", "each"), [(1, 1), (1, 9), (6, 1)])
def test_with_nothing_to_go_by_the_gains_are_finite(classes, each):
    features, rows = drawn(0, [1.0] * 5, each)
    gain = group_gain(statistics_of(features[rows < classes], rows[rows < classes]), WIDTH, GROUPS, 1.2)
    assert gain.isfinite().all() and gain.min() > 0.1 * gain.max()


@pytest.mark.parametrize("seed", range(5))
def test_removing_samples_leaves_the_statistics_of_the_rest(seed):
    features, rows = drawn(seed, [1.0], each=4)
    gone = (torch.rand(len(rows)) < 0.4) | (rows == 2)
    gone[-1] = False
    statistics = statistics_of(features, rows)
    statistics.remove(features[gone], rows[gone])
    for name, expected in vars(statistics_of(features[~gone], rows[~gone])).items():
        torch.testing.assert_close(getattr(statistics, name), expected, atol=1e-4, rtol=1e-4)
