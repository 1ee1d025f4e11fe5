import pytest
from sklearn.metrics import balanced_accuracy_score, precision_recall_fscore_support

from nhlora_hf.evaluation.class_report import class_report, got_worse
from nhlora_hf.evaluation.metrics import METRICS
from nhlora_hf.results import summarise

MATRIX = [[0.8], [0.9, 0.7], [0.6, 0.75, 0.5]]
BY_HAND = {
    "final_accuracy": 0.61667,
    "average_incremental_accuracy": 0.73889,
    "forgetting": 0.15,
    "backward_transfer": -0.075,
    "last_task_accuracy": 0.5,
    "mean_task_accuracy": 0.61667,
}


@pytest.mark.parametrize("metric", METRICS)
def test_each_evaluate_module_gives_the_hand_worked_value_offline(hub, metric):
    value = metric().compute(accuracies=MATRIX, test_images=[10, 10, 10])
    assert value == pytest.approx({metric.key: BY_HAND[metric.key]}, abs=1e-5)
    assert not hub.requests


def test_pooling_weighs_tasks_by_their_images():
    figures = summarise(MATRIX, [10, 20, 70])
    assert figures["final_accuracy"] == pytest.approx((6 + 15 + 35) / 100)
    assert figures["mean_task_accuracy"] == pytest.approx(0.61667, abs=1e-5)


def test_one_task_leaves_forgetting_undefined():
    figures = summarise([[0.8]], [10])
    assert (figures["forgetting"], figures["backward_transfer"], figures["final_accuracy"]) == (None, None, 0.8)


def test_a_missing_cell_is_never_read_as_zero():
    figures = summarise([[0.8], [None, 0.7]], [10, 10])
    assert {key: value for key, value in figures.items() if value is not None} == {"last_task_accuracy": 0.7}


def test_the_class_report_agrees_with_scikit_learn():
    labels, answers = list("aaaabbbcc"), list("aabcbbacc")
    report = class_report(labels, answers)
    precision, recall, _, _ = precision_recall_fscore_support(labels, answers)
    assert [entry["precision"] for entry in report["classes"].values()] == pytest.approx(precision)
    assert [entry["recall"] for entry in report["classes"].values()] == pytest.approx(recall)
    assert report["balanced_accuracy"] == pytest.approx(balanced_accuracy_score(labels, answers))
    assert report["classes"]["a"]["confused_with"] == {"b": 1, "c": 1}


def test_a_class_that_is_no_longer_known_got_worse():
    worse = got_worse(class_report("aabb", "abbb"), class_report("aabbc", "aabac"))
    assert [(entry["class"], entry["drop"]) for entry in worse] == [("c", 1.0), ("a", 0.5)]
