"""The plain functions of features and class statistics, on Gaussian classes."""

import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from nhlora_hf.heads import ClassStatistics, HeadSettings
from nhlora_hf.review.duplicates import LEAF, Copies, sketch
from nhlora_hf.review.groups import candidate_classes, worth_labelling
from nhlora_hf.review.page import Block, Section, fitted
from nhlora_hf.review.suspects import at_risk, cross_validate, has_learnt, suspects
from nhlora_hf.review.whitening import LeftOut, StoredClasses
from tests.support import tiny

WIDTH = 48
NOTHING = StoredClasses(
    [], ClassStatistics.empty(0, WIDTH, torch.device("cpu")), HeadSettings(WIDTH, 0, 1.2, 1.0, 0.06), 1.0
)


def centres(count, seed=0):
    torch.manual_seed(seed)
    return 1.2 * torch.randn(count, WIDTH)


def draw(means, classes, count):
    rows = torch.tensor(list(classes)).repeat_interleave(count)
    return means[rows] + torch.randn(len(rows), WIDTH), [f"c{row:02}" for row in rows.tolist()]


def knowing(features, labels):
    known, rows = NOTHING.placed(features, labels)
    return known.with_images(features, rows)


def test_leaving_one_out_in_closed_form_equals_fitting_without_it():
    features, labels = draw(centres(3), range(3), 6)
    known, rows = knowing(features, labels), NOTHING.placed(features, labels)[1]
    # Each image has a near-copy, which is not held, and must be scored without the original too.
    scored, firsts = torch.cat([features, features + 0.2 * torch.randn(18, WIDTH)]), torch.arange(18).repeat(2)
    cosines = LeftOut(known, scored, rows[firsts], torch.arange(36) < 18, firsts).cosines(torch.arange(36))
    ridge, centre = 1.2 * known.statistics.covariance().trace() / WIDTH, known.statistics.means.mean(dim=0)
    expected = []
    for index in range(36):
        others = torch.arange(18) != firsts[index]
        means = torch.stack([features[others & (rows == row)].mean(dim=0) for row in range(3)])
        residuals = (features - means[rows])[others]
        root = torch.linalg.cholesky(torch.linalg.inv(residuals.T @ residuals / 15 + ridge * torch.eye(WIDTH)))
        expected.append(F.cosine_similarity((scored[index] - centre) @ root, (means - centre) @ root))
    factor = cosines[0, 0] / expected[0][0]  # for the noise in a mean, which is alike in classes of one size
    assert 1 < factor < 1.3
    torch.testing.assert_close(cosines, factor * torch.stack(expected), atol=1e-3, rtol=0)


@pytest.mark.parametrize("seed", range(4))
def test_exactly_the_wrong_labels_are_suspected(seed):
    means = centres(6, seed)
    known = knowing(*draw(means, [0, 1, 2], 20))
    features, labels = draw(means, [3, 4, 5], 15)
    assert suspects(cross_validate(known, features, labels)) == []
    wrong = {0: "c04", 1: "c05", 15: "c03", 16: "c05", 30: "c03"}
    features[44], truth = draw(means, [1], 1)[0][0], [*labels[:44], "c01"]  # of an old class
    found = suspects(cross_validate(known, features, [wrong.get(i, label) for i, label in enumerate(labels)]))
    assert {each.index: each.suggestion for each in found} == {index: truth[index] for index in [*wrong, 44]}
    assert known.statistics.counts.tolist() == [20] * 3


@pytest.mark.parametrize(("copies", "noise"), [(3, 0.0), (3, 0.2), (12, 0.0), (12, 0.2), (40, 0.0)])
def test_copies_of_a_wrong_label_are_all_suspected(copies, noise):
    means = centres(3, copies)
    features, labels = draw(means, range(3), 15)
    strays = draw(means, [0], 1)[0] + noise * torch.randn(copies, WIDTH)
    scored = cross_validate(NOTHING, torch.cat([features, strays]), labels + ["c01"] * copies)
    assert {each.index: each.suggestion for each in suspects(scored)} == dict.fromkeys(range(45, 45 + copies), "c00")


def test_of_one_image_under_two_labels_only_the_wrong_one_is_suspected():
    features, labels = draw(centres(3), range(3), 15)
    scored = cross_validate(NOTHING, torch.cat([features[[0, 0]], features]), ["c01", "c01", *labels])
    assert sorted(each.index for each in suspects(scored)) == [0, 1]


def test_a_small_share_of_labels_that_are_wrong_in_one_way_is_suspected_in_large_classes_too():
    torch.manual_seed(0)
    rows, width = torch.arange(4000) % 8, 1024
    features = torch.randn(8, width)[rows] + torch.randn(len(rows), width)
    rows[::101] = (rows[::101] + 1) % 8
    statistics = ClassStatistics.empty(0, width, torch.device("cpu"))
    nothing = StoredClasses([], statistics, HeadSettings(width, 0, 1.2, 1.0, 0.06), 1.0)
    found = suspects(cross_validate(nothing, features, list(map(str, rows.tolist()))))
    assert sorted(each.index for each in found) == list(range(0, len(rows), 101))


def test_copying_every_image_changes_no_doubt():
    features, labels = draw(centres(3) / 4, range(3), 12)
    once, thrice = (cross_validate(NOTHING, features.repeat(n, 1), labels * n) for n in (1, 3))
    torch.testing.assert_close(thrice.doubts, once.doubts.repeat(3), atol=1e-3, rtol=0)
    torch.testing.assert_close(thrice.attraction, once.attraction)


@pytest.mark.parametrize("kind", ["tight", "dense"])
def test_a_class_of_similar_images_is_not_taken_for_one_set_of_copies(kind):
    means = centres(3)
    features, labels = draw(means, [1, 2], 30)
    similar = 0.1 * torch.randn(300, WIDTH)
    if kind == "dense":  # with few dimensions, every image has a close neighbour
        similar += 0.7 * torch.randn(300, 5) @ torch.randn(5, WIDTH)
    features = torch.cat([features, draw(means, [1], 5)[0], means[0] + similar])
    scored = cross_validate(NOTHING, features, labels + ["c00"] * 305)
    assert scored.known.statistics.counts[0] > 100
    assert sorted(scored.doubts.topk(5).indices.tolist()) == list(range(60, 65))


def test_copies_are_found_among_many_without_comparing_all_pairs(monkeypatch):
    compared, distances = [], Copies._distances
    monkeypatch.setattr(Copies, "_distances", lambda self, leaf: compared.append(len(leaf)) or distances(self, leaf))
    features, labels = draw(centres(4), range(4), LEAF)
    originals = torch.randperm(len(labels))[:200]
    features = torch.cat([features, features[originals] + 0.2 * torch.randn(200, WIDTH)])
    known, rows = NOTHING.placed(features, labels + [labels[index] for index in originals])
    assert Copies(known, features, rows).firsts().tolist() == [*range(len(labels)), *originals.tolist()]
    assert max(compared) <= LEAF and sum(compared) <= 8 * len(rows)


def test_too_few_images_or_classes_accuse_nothing():
    features, _ = draw(centres(2), [0, 1], 10)
    assert suspects(cross_validate(NOTHING, features, ["one"] * 20)) == []
    assert suspects(cross_validate(NOTHING, features, list(map(str, range(20))))) == []
    assert suspects(cross_validate(NOTHING, torch.ones(8, WIDTH), ["a", "b"] * 4)) == []


def test_both_parts_of_a_merged_class_are_rightly_labelled():
    means = centres(3)
    apart = knowing(*draw(means, range(3), 20))
    merged = StoredClasses(["both", "both", "other"], apart.statistics, apart.settings, 1.0)
    scored = cross_validate(merged, draw(means, range(3), 5)[0], ["both"] * 10 + ["other"] * 5)
    assert scored.rows.tolist() == [0] * 5 + [1] * 5 + [2] * 5 and suspects(scored) == []


def test_learnt_images_are_told_from_fresh_ones():
    means = centres(3)
    learnt = draw(means, range(3), 12)
    known = knowing(*learnt)
    assert has_learnt(known, *learnt) and not has_learnt(known, *draw(means, range(3), 12))


@pytest.mark.parametrize("seed", range(3))
def test_only_the_old_class_beside_a_new_one_is_at_risk(seed):
    means = centres(12, seed)
    means[10] = means[4] + 0.3 * torch.randn(WIDTH)
    known = knowing(*draw(means, range(10), 20))
    assert at_risk(known, cross_validate(known, *draw(means, [10, 11], 20)))[0] == {"class": "c04", "to": "c10"}
    assert at_risk(known, cross_validate(known, *draw(means, [4], 20))) == []


@pytest.mark.parametrize("count", [20, 1500])
def test_new_classes_come_out_as_pure_groups_even_among_more_images_than_are_clustered(count):
    means = centres(8)
    known = knowing(*draw(means, range(5), 30))
    features, labels = draw(means, range(8), count)
    novelty = torch.cat([torch.rand(5 * count), 1 - 0.3 * torch.rand(3 * count)])
    groups = [[labels[i] for i in group] for group in candidate_classes(known, features, novelty)]
    assert sorted(groups[:3]) == [[name] * count for name in ("c05", "c06", "c07")]
    assert candidate_classes(known, features[: 5 * count], torch.full((5 * count,), 0.7)) != []
    assert candidate_classes(known, features[: 5 * count], torch.tensor([0.3, 0.6]).repeat(5 * count // 2)) == []


def test_stray_images_of_known_classes_stay_out_of_a_new_classs_group():
    means = centres(41)
    known = knowing(*draw(means, range(40), 20))
    features = torch.cat([draw(means, [40], 20)[0], draw(means, range(40), 1)[0]])
    assert list(map(sorted, candidate_classes(known, features, torch.full((60,), 0.8)))) == [list(range(20))]


def test_attraction_is_a_share_of_each_new_class_and_highest_for_its_old_neighbour():
    means = centres(12)
    means[10] = means[4] + 0.3 * torch.randn(WIDTH)
    known = knowing(*draw(means, range(10), 20))
    attraction = cross_validate(known, *draw(means, [7, 10, 11], 20)).attraction
    assert attraction.sum() == pytest.approx(2) and attraction[:10].argmax() == 4


def test_close_calls_take_turns_by_pair_of_classes():
    scores = torch.tensor([[0.5, 0.49], [0.5, 0.48], [0.6, 0.3], [0.99, 0.01], [0.5, 0.5]])
    classes = torch.tensor([[0, 1], [1, 0], [2, 0], [3, 0], [4, 0]])
    assert worth_labelling(scores, classes, torch.arange(5) < 4) == [0, 2, 1]


def test_duplicates_must_agree_in_pixels_and_in_features():
    first, second = tiny.images("red 0", 2)
    images = [first, second, first.resize((48, 48), Image.Resampling.NEAREST), first, first]
    features = torch.tensor([0.0, 0.0, 0.1, 0.2, 5.0])[:, None].repeat(1, WIDTH)
    known, rows = NOTHING.placed(features, ["one"] * 5)
    assert Copies(known, features, rows).near_duplicates(torch.stack(list(map(sketch, images)))) == [[0, 2, 3]]


def test_a_page_of_ten_thousand_images_shows_the_first_blocks_and_counts_the_rest():
    pairs = [Block("pair", list(range(start, start + 90))) for start in range(0, 9000, 90)]
    sections = [Section("a", "", "", pairs), Section("b", "", "", [Block("", list(range(9000, 9990)))])]
    first, second, third = fitted([*sections, Section("c", "", "", [Block("", list(range(9990, 10000)))])], 210)
    assert [len(block.shown) for block in first.blocks] == [4] * 25 + [0] * 75
    assert second.blocks[0].shown == list(range(9000, 9100))
    assert [section.left_out for section in (first, second, third)] == [8900, 890, 0]


@pytest.mark.parametrize(("max_images", "each", "others"), [(1, 1, 0), (10, 1, 0), (70, 4, 30)])
def test_every_group_is_shown_however_little_room_there_is(max_images, each, others):
    groups = [Block("group", list(range(start, start + 90)), is_group=True) for start in range(0, 900, 90)]
    sections = [Section("a", "", "", groups), Section("b", "", "", [Block("", list(range(900, 990)))])]
    first, second = fitted(sections, max_images)
    assert [len(block.shown) for block in first.blocks] == [each] * 10 and len(second.blocks[0].shown) == others
    assert first.blocks[0].shown == [0, 30, 59, 89][:each]
