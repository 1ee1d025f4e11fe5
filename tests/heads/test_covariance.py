"""Both forms of the covariance against a dense reference in float64, and the search for the softmax's scale."""

import pytest
import torch
import torch.nn.functional as F

from nhlora_hf.heads.base import HeadSettings
from nhlora_hf.heads.covariance import Covariances, Dense, LowRank
from nhlora_hf.heads.held_out import best_log_scale
from nhlora_hf.heads.statistics import ClassStatistics

WIDTH, FEATURES = 150, 1050
SETTINGS = HeadSettings(WIDTH, 6, shrinkage=1.2, patch_gain=None, reject_rate=0.05)


def statistics_of(images):
    torch.manual_seed(images)
    features = torch.randn(images, FEATURES) / torch.arange(1, FEATURES + 1) ** 0.5 @ torch.randn(FEATURES, FEATURES)
    features[:, :WIDTH] /= 100
    statistics = ClassStatistics.empty(5, FEATURES, torch.device("cpu"))
    statistics.add(features, torch.arange(images) % 5)
    return statistics


def assert_near(found, expected):
    assert (found - expected).norm() <= 1e-3 * expected.norm()


@pytest.mark.parametrize("images, form", [(5, LowRank), (12, LowRank), (300, LowRank), (700, Dense)])
def test_either_form_agrees_with_the_inverse(images, form):
    statistics, points = statistics_of(images), torch.randn(7, FEATURES)
    covariance = Covariances(statistics, SETTINGS).under(2.0)
    gain = statistics.gain(WIDTH).double() * torch.tensor([1] * WIDTH + [2] * (FEATURES - WIDTH))
    matrix = statistics.covariance() * gain * gain[:, None]
    precision = (matrix + covariance.ridge * torch.eye(FEATURES, dtype=torch.float64)).inverse()
    whitened, exact = covariance.whiten(points), points.double()
    assert isinstance(covariance, form)
    assert_near(covariance.times(points), exact @ matrix)
    assert_near(covariance.solve(points), exact @ precision)
    assert_near(whitened @ whitened.T, exact @ precision @ exact.T)
    assert covariance.fitted_dimensions() == pytest.approx(float((matrix * precision).sum()), rel=1e-3)


def test_a_scatter_of_more_rank_than_images_is_factorised_whole():
    statistics = statistics_of(12)
    statistics.scatter += torch.eye(FEATURES)
    assert isinstance(Covariances(statistics, SETTINGS).under(1.0), Dense)


@pytest.mark.parametrize("signal", [-1.0, 0.1, 0.5, 9.0])
def test_the_scale_is_the_best_of_all_candidates(signal):
    torch.manual_seed(0)
    rows = torch.arange(300) % 6
    scores = 0.2 * torch.randn(300, 6) + signal * F.one_hot(rows)
    losses = [F.cross_entropy(scores * s.exp(), rows, label_smoothing=1 / 302) for s in torch.linspace(0, 4.5, 91)]
    assert best_log_scale(scores, rows)[1].mean() == pytest.approx(float(min(losses)), rel=1e-5)
