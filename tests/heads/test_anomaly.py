import numpy as np
import torch
from scipy.spatial.distance import mahalanobis

from nhlora_hf.heads.anomaly import SHRINKAGE, PatchGaussians, patch_moments


def test_heat_is_scipys_mahalanobis_distance_where_all_patches_are_alike():
    torch.manual_seed(0)
    good = torch.randn(50, 2, 4, 4, 5) @ torch.randn(5, 5) + 3
    model, token = PatchGaussians(5), torch.randn(2, 5)
    model.fit_gaussians(patch_moments(good))
    expected = []
    for depth in range(2):
        patches = good[:, depth].flatten(0, 2).double().numpy()
        covariance = np.cov(patches.T, bias=True)
        inverse = np.linalg.inv(covariance + SHRINKAGE * np.trace(covariance) / 5 * np.eye(5))
        squares = [mahalanobis(own, patches.mean(0), inverse) ** 2 for own in [token[depth].numpy(), *patches]]
        expected.append(squares[0] / np.mean(squares[1:]))
    heat = model.heat(token[None, :, None, None].expand(1, 2, 4, 4, 5))
    np.testing.assert_allclose(heat, np.full(heat.shape, np.mean(expected)), rtol=1e-3)
