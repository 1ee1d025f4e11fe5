"""Where the patch features are one group, the head leans on them as far as they help images that it has not seen."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F

from nhlora_hf import NHLoraConfig
from nhlora_hf.heads.calibration import chosen_gain, gain_losses
from nhlora_hf.heads.held_out import HeldOut
from nhlora_hf.heads.lda import WhitenedHead
from nhlora_hf.heads.statistics import ClassStatistics

WIDTH = 20


def taught(seed, token_signal, prefix_signal, each=24):
    torch.manual_seed(seed)
    rows = torch.arange(8).repeat(each)
    apart = torch.tensor([token_signal] * WIDTH + [prefix_signal] * 4 * WIDTH)
    features = (apart * torch.randn(8, 5 * WIDTH))[rows] + torch.randn(len(rows), 5 * WIDTH)
    statistics = ClassStatistics.empty(8, 5 * WIDTH, torch.device("cpu"))
    statistics.add(features, rows)
    return HeldOut(features, rows), statistics


def gain_for(sample, statistics, **options):
    config = NHLoraConfig(pooling="centre", **options).head_settings(WIDTH)
    return chosen_gain(gain_losses(sample, statistics, config), config)


@pytest.mark.parametrize("seed", range(3))
def test_the_gain_follows_the_part_that_tells_classes_apart(seed):
    assert gain_for(*taught(seed, 0.6, 0.0)) < 0.8 and gain_for(*taught(seed, 0.0, 0.35)) > 2**0.5


def test_with_no_evidence_the_gain_is_the_middle_and_a_given_gain_stands():
    assert gain_for(*taught(0, 0.0, 0.35, each=1)) == pytest.approx(2**0.5)
    assert gain_for(*taught(0, 0.0, 0.35), prefix_gain=0.5) == 0.5


def test_a_sample_of_under_a_twentieth_of_the_images_has_no_say():
    sample, statistics = taught(0, 0.0, 0.35)
    for times, is_large_enough in [(19, True), (21, False)]:
        larger = dataclasses.replace(statistics, counts=times * statistics.counts)
        assert gain_losses(sample, larger, NHLoraConfig(pooling="centre").head_settings(WIDTH)).any() == is_large_enough


def test_the_gains_are_weighted_by_likelihood():
    # Over both classes, gain 4 is three times as likely as gain 1, and the others are ruled out.
    losses = torch.tensor([[50, math.log(3), 50, 2], [50, 2, 50, 0]])
    assert chosen_gain(losses, NHLoraConfig(pooling="centre").head_settings(WIDTH)) == pytest.approx(4**0.75)


@pytest.mark.parametrize("gain", [0.25, 4.0])
def test_a_gain_is_a_ridge_of_their_own_for_the_prefix_features(gain):
    sample, statistics = taught(0, 0.5, 0.3)
    head = WhitenedHead(NHLoraConfig(pooling="centre").head_settings(WIDTH), 0)
    head.fit(statistics, gain)
    equalised = statistics.gain(WIDTH).double()
    covariance = statistics.covariance() * equalised * equalised[:, None]
    ridges = 1.2 * covariance.diagonal().mean() * torch.tensor([1] * WIDTH + [gain**-2] * 4 * WIDTH)
    variances, directions = torch.linalg.eigh(covariance + ridges.diag())
    images, means = (
        F.normalize((points - statistics.means.mean(dim=0)) * equalised @ directions / variances.sqrt(), dim=1)
        for points in (sample.features, statistics.means)
    )
    cosines, expected = head.cosines(sample.features).double(), images @ means.T
    torch.testing.assert_close(cosines / cosines.norm(), expected / expected.norm(), atol=1e-5, rtol=0)


def test_each_image_is_held_out_once_and_is_missing_from_its_folds_statistics():
    sample, statistics = taught(0, 0.5, 0.3)
    folds = list(sample.folds(statistics))
    assert sorted(torch.cat([fold.features[:, 0] for fold in folds])) == sorted(sample.features[:, 0])
    rest = torch.cat([fold.features[fold.rows == 3] for fold in folds[1:]])
    torch.testing.assert_close(folds[0].means[3], rest.mean(dim=0))
