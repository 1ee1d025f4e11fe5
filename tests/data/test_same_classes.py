from collections import Counter

import numpy as np
import pytest

from nhlora_hf import NHLoraError, data_incremental, rotated
from tests.support import tiny


def test_shares_hold_every_image_once_and_every_class():
    whole = tiny.task(tiny.names("red", 3), 7, tested=3)
    tasks = data_incremental(whole, 3)
    for part in ("train", "test"):
        assert sorted(row for task in tasks for row in getattr(task, part).rows) == getattr(whole, part).rows
    assert [sorted(Counter(task.train.labels).values()) for task in tasks] == [[2, 2, 3]] * 3
    with pytest.raises(NHLoraError, match="between 1 and 7, the images of the smallest class"):
        data_incremental(whole, 8)


def test_rotations_turn_training_and_test_images_alike():
    whole = tiny.task(tiny.names("red", 2), 2, tested=1)
    upright, turned = rotated(whole, 2, seed=None)
    assert (upright.name, turned.name) == ("0.0 degrees", "90.0 degrees")
    for part in ("train", "test"):
        assert np.array_equal(getattr(turned, part).image(1), np.rot90(getattr(whole, part).image(1)))
    angles = [[task.name for task in rotated(whole, 5, seed)] for seed in (1, 1, 2)]
    assert angles[0] == angles[1] != angles[2]
