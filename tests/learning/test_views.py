"""Augmented views in the head's covariance."""

import pytest
import torch
from torch.testing import assert_close

from nhlora_hf import Classifier, NHLoraConfig, NHLoraError, Task
from nhlora_hf.classifier.reviewing import Review
from nhlora_hf.heads.held_out import HeldOut
from nhlora_hf.heads.statistics import ClassStatistics
from nhlora_hf.learning.state import read_state
from nhlora_hf.tuner.adapter import Adapter
from tests.support import tiny
from tests.support.tiny import names

CPU = torch.device("cpu")
# Only the first task trains, and every task is hard enough to get views.
OPTIONS = tiny.DEFAULT_OPTIONS | {"easy_novelty": 0.0, "max_query_slots": 0}
LEARNING = tiny.TRAINING | {"hold_back": False, "precision": "float32", "trust_labels": True}


def statistics_of(features, rows, classes):
    statistics = ClassStatistics.empty(classes, features.shape[1], CPU)
    statistics.add(features, rows)
    return statistics


def state(classifier):
    return read_state(Adapter(classifier.model))


@pytest.fixture(scope="module")
def first(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("views") / "v1"
    Classifier.create(base, config=NHLoraConfig(**OPTIONS)).learn(tiny.dataset(names("red")), folder, **LEARNING)
    return folder


def second(first, folder, **options):
    classifier = Classifier.load(first)
    vars(Adapter(classifier.model).config).update(options)
    entry = classifier.learn(tiny.dataset(names("red", 2, start=4)), folder, **LEARNING)
    assert entry["head_only"]
    return classifier


def test_a_view_adds_what_a_class_of_the_image_and_its_view_would():
    image, view = torch.randn(2, 5, 7, generator=torch.Generator().manual_seed(0))
    pairs = statistics_of(torch.cat([image, view]), torch.arange(5).repeat(2), classes=5)
    varied = ClassStatistics.empty(1, 7, CPU)
    varied.add_variation((view - image) / 2**0.5)
    assert_close(varied.scatter, pairs.scatter)
    assert varied.freedom == pairs.freedom == 5 and not varied.means.any()


def test_a_fold_leaves_out_the_views_of_its_images():
    generator = torch.Generator().manual_seed(0)
    features, differences = torch.randn(24, 6, generator=generator), torch.randn(30, 6, generator=generator)
    rows, places = torch.arange(24) % 3, torch.arange(30) % 24
    whole = statistics_of(features, rows, classes=3)
    whole.add_variation(differences)
    folds = list(HeldOut(features, rows, (places, differences)).folds(whole))
    assert len(folds) == 4
    for fold in folds:
        is_kept = ~(features[:, None] == fold.features).all(dim=2).any(dim=1)
        rest = statistics_of(features[is_kept], rows[is_kept], classes=3)
        rest.add_variation(differences[is_kept[places]])
        assert_close(fold.others().scatter, rest.scatter, atol=1e-4, rtol=1e-4)
        assert fold.freedom == rest.freedom


@pytest.mark.parametrize(
    ("options", "views"),
    [({}, 48), ({"covariance_views": 30}, 30), ({"covariance_views": 5}, 5), ({"augment": False}, 0)],
)
def test_views_widen_the_covariance_within_their_budget_and_move_nothing_else(first, tmp_path, options, views):
    plain = state(second(first, tmp_path / "plain", covariance_views=0))
    viewed = state(second(first, tmp_path / "viewed", **options))
    assert viewed.statistics.freedom - plain.statistics.freedom == views
    assert torch.equal(viewed.statistics.means, plain.statistics.means)
    assert torch.equal(viewed.statistics.counts, plain.statistics.counts)
    added = torch.linalg.eigvalsh((viewed.statistics.scatter - plain.statistics.scatter).double())
    # At 16 px, some crops round to the whole image.
    assert added.min() > -1e-3 and views / 2 <= (added > 1e-3).sum() <= views
    held = [bits.bit_count() for bits in viewed.index.views[viewed.index.tasks == 1].tolist()]
    assert sum(held) == views and max(held) - min(held) <= 1


def test_forgetting_a_round_takes_its_views_out_too(first, tmp_path):
    classifier = second(first, tmp_path / "v2", covariance_views=30)
    classifier.forget(tiny.dataset(names("red", 2, start=4)), tmp_path / "v3")
    now, before = state(classifier).statistics, state(Classifier.load(first)).statistics
    assert now.freedom == before.freedom
    assert_close(now.scatter, before.scatter, atol=1e-3, rtol=1e-3)


def test_after_rehearsing_every_image_the_index_names_the_views_that_the_statistics_hold(first, tmp_path):
    classifier, old, new = Classifier.load(first), tiny.dataset(names("red")), tiny.dataset(names("red", 2, start=4))
    Adapter(classifier.model).config.covariance_views = 30  # 90 for all 72 images, so that only some get two
    assert not classifier.learn(new, tmp_path / "v2", rehearse=old, **LEARNING)["head_only"]
    assert state(classifier).statistics.freedom == 72 - 6 + 90
    # With all but one image forgotten, any view that was missed or wrongly remade would leave some scatter.
    total = state(classifier).statistics.scatter.trace()
    classifier.forget(old, tmp_path / "v3")
    classifier.forget(new.select(range(1, len(new))), tmp_path / "v4")
    left = state(classifier)
    assert left.statistics.freedom == int(left.index.views.max()).bit_count()
    assert (torch.linalg.eigvalsh(left.statistics.scatter.double()) > 1e-5 * total).sum() == left.statistics.freedom


def assert_same_statistics(found, expected):
    found, expected = state(found).statistics, state(expected).statistics
    assert found.freedom == expected.freedom
    assert_close(found.scatter, expected.scatter, atol=1e-3, rtol=1e-3)


def test_combining_counts_the_views_of_shared_images_once(first, tmp_path):
    shared = tiny.dataset(names("red", 2, start=4))
    second(first, tmp_path / "north")
    south = Classifier.load(first)
    south.learn(tiny.dataset(names("red", 1, start=6)), tmp_path / "between", **LEARNING | {"effort": "head"})
    south.learn(shared, tmp_path / "south", **LEARNING)
    sides = [tmp_path / "north", tmp_path / "south"]
    both = Classifier.combine(sides, tmp_path / "both", parent=first, images=shared)
    assert_same_statistics(both, south)


def test_combining_takes_out_once_the_views_that_both_sides_forgot(first, tmp_path):
    second(first, tmp_path / "v2")
    learnt = tiny.dataset(names("red", 2, start=4))
    Classifier.load(tmp_path / "v2").forget(learnt.select(range(6)), tmp_path / "north")
    Classifier.load(tmp_path / "v2").forget(learnt.select(range(3, 9)), tmp_path / "south")
    sides = [tmp_path / "north", tmp_path / "south"]
    both = Classifier.combine(sides, tmp_path / "both", parent=tmp_path / "v2", images=learnt)
    in_turn = Classifier.load(tmp_path / "v2")
    in_turn.forget(learnt.select(range(9)), tmp_path / "in_turn")
    assert_same_statistics(both, in_turn)


def test_review_judges_learnt_images_without_their_views(first, tmp_path):
    classifier = second(first, tmp_path / "v2")
    examples = Task.from_dataset(tiny.dataset(names("red", 2, start=4))).train
    review = Review(Adapter(classifier.model), classifier.processor, examples, True, tmp_path / "review")
    before = state(Classifier.load(first)).statistics
    assert review.known.statistics.freedom == before.freedom
    assert_close(review.known.statistics.scatter, before.scatter, atol=1e-3, rtol=1e-3)


def test_a_version_whose_views_were_renewed_is_forgotten_only_with_its_images(first, tmp_path):
    classifier = second(first, tmp_path / "v2", covariance_views=5)
    old = tiny.dataset(names("red", 6))
    classifier.learn(tiny.dataset(names("red", 2, start=6)), tmp_path / "v3", rehearse=old, **LEARNING)
    with pytest.raises(NHLoraError, match="taken all statistics afresh"):
        classifier.forget(version=tmp_path / "v2", output_dir=tmp_path / "v4")
