"""The release gate fails on real losses and on untested classes, and not on chance."""

from math import comb

import numpy as np
import pytest

from nhlora_hf import Classifier, NHLoraError
from nhlora_hf.classifier import evaluating
from nhlora_hf.evaluation.class_report import class_report
from tests.support import tiny


def judged(classes, tolerance=None):
    """Each class is given as how many images (both, only the old, only the new, neither) models get right."""
    outcomes = [(True, True), (True, False), (False, True), (False, False)]
    rows = [
        (str(name), *outcome)
        for name, sizes in enumerate(classes)
        for outcome, size in zip(outcomes, sizes, strict=True)
        for _ in range(size)
    ]
    labels = [row[0] for row in rows]
    old, new = (class_report(labels, [row[0] if row[side] else "?" for row in rows]) for side in (1, 2))
    was, now = ({index for index, row in enumerate(rows) if row[side]} for side in (1, 2))
    report, names = evaluating.compare(labels, new, old, now, was), list(old["classes"])
    return evaluating.verdict(report, names, names, names, tolerance, None)


@pytest.mark.parametrize(
    ("classes", "tolerance", "passed", "failed"),
    [
        ([(14, 1, 0, 0), (14, 1, 0, 0), (8, 0, 7, 0)], None, True, []),
        ([(14, 1, 0, 0), (14, 1, 0, 0), (8, 0, 7, 0)], 0.05, False, ["0", "1"]),
        ([(25, 5, 0, 0), (20, 1, 9, 0)], 0.2, True, []),
        ([(25, 5, 0, 0), (20, 0, 2, 0), (20, 1, 2, 0)], None, False, ["0"]),  # p = 1/32
        ([(26, 4, 0, 0), (20, 0, 2, 0)], None, True, []),  # p = 1/16
        ([(3, 3, 0, 0), (20, 0, 4, 0)], None, False, ["0"]),  # half the recall, and three images
        ([(0, 2, 0, 0), (20, 0, 4, 0)], None, True, []),
        ([(14, 1, 0, 0)] * 6, None, False, []),  # only the sum is significant
    ],
)
def test_verdicts_worked_by_hand(classes, tolerance, passed, failed):
    assert judged(classes, tolerance) == {"passed": passed, "failed": failed, "untested": []}


def test_equally_good_models_of_many_classes_rarely_fail():
    generator = np.random.default_rng(0)
    trials = [judged(generator.multinomial(50, [0.7, 0.1, 0.1, 0.1], 100).tolist()) for _ in range(30)]
    assert sum(not trial["passed"] for trial in trials) <= 4  # without the correction, 9 in 10 fail


def test_chance_is_the_tail_of_the_binomial():
    for lost in range(14):
        for gained in range(6):
            tail = sum(comb(lost + gained, count) for count in range(gained + 1)) / 2 ** (lost + gained)
            assert evaluating.within_chance(lost, gained) == (tail > 0.05)
    assert evaluating.within_chance(50_000, 49_900) and not evaluating.within_chance(50_000, 49_000)


def test_an_old_class_without_an_image_fails_the_gate(cli, run, tmp_path):
    classifier = Classifier.load(run)
    classifier.edit(retire="blue 0")
    classifier.save(tmp_path / "v2")
    checks = tiny.write_folder(tmp_path / "checks", classifier.classes, 2, "probe")
    status, out, _ = cli("evaluate", tmp_path / "v2", checks, "--against", run)
    assert status == 3 and "old classes without an image to test: blue 0." in out
    assert classifier.evaluate(checks, against=classifier)["passed"]
    with pytest.raises(NHLoraError, match="tolerance needs against"):
        classifier.evaluate(checks, tolerance=0.1)
