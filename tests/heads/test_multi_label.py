import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge

from nhlora_hf.heads.multi_label import PATCH_GAIN, RIDGE, LabelStatistics, Regressions

WIDTH = 6


def sample(seed, images=40, labels=3):
    chance = torch.Generator().manual_seed(seed)
    annotations = (torch.rand(images, labels, generator=chance) < 0.4).long()
    features = torch.randn(images, WIDTH, generator=chance) + annotations.float() @ torch.eye(labels, WIDTH) * 2
    return features, annotations.masked_fill(torch.rand(images, labels, generator=chance) < 0.2, -1)


def sums(features, annotations):
    points, labels = F.pad(features, (0, 1), value=1), annotations.shape[1]
    found = LabelStatistics.empty(labels, WIDTH)
    found.moments = torch.stack([points[own >= 0].T @ points[own >= 0] for own in annotations.T])
    found.groups, found.present = torch.arange(1.0, labels + 1), (annotations > 0).float().T @ points
    return found


def ridge_for(features):
    return Ridge(alpha=RIDGE * (1 + PATCH_GAIN**2) * float(features.var(dim=0, correction=0).sum()))


@pytest.mark.parametrize("seed", range(3))
def test_each_label_is_scikit_learns_ridge_on_its_annotated_images_alone(seed):
    features, annotations = sample(seed)
    ours = Regressions(sums(features, annotations), WIDTH).scores(features)
    for label, truth in enumerate(annotations.T):
        known = truth >= 0
        theirs = ridge_for(features[known]).fit(features[known], truth[known]).predict(features)
        low, high = theirs[truth == 0].mean(), theirs[truth == 1].mean()
        np.testing.assert_allclose(ours[:, label], (theirs - low) / (high - low), atol=1e-3)


def test_left_out_scores_equal_refitting_without_the_image():
    features, annotations = sample(0, labels=1)
    known = annotations[:, 0] >= 0
    features, truth = features[known], annotations[known]
    ours = Regressions(sums(features, truth), WIDTH, features).left_out(features, truth.float())
    model = ridge_for(features)
    whole = model.fit(features, truth[:, 0]).predict(features)
    low, high = whole[truth[:, 0] == 0].mean(), whole[truth[:, 0] == 1].mean()
    for image in range(5):
        others = torch.arange(len(features)) != image
        theirs = model.fit(features[others], truth[others, 0]).predict(features[image, None])[0]
        assert ours[image, 0] == pytest.approx((theirs - low) / (high - low), abs=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_sums_add_up_in_any_order_and_can_be_taken_out(seed):
    features, annotations = sample(seed)
    parts = [sums(features[own], annotations[own]) for own in torch.arange(40).split(15)]
    total, rows = LabelStatistics.empty(3, WIDTH), torch.arange(3)
    for part in [parts[2], parts[0], parts[1], parts[0]]:
        total.add(part, rows)
    total.add(parts[0], rows, times=-1)
    expected = Regressions(sums(features, annotations), WIDTH)
    torch.testing.assert_close(Regressions(total, WIDTH).weight, expected.weight, atol=1e-4, rtol=1e-3)
