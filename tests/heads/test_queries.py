"""Query slots: what one learns, what it may change, and its life in an adapter."""

import numpy as np
import onnxruntime
import pytest
import torch
from peft import AutoPeftModel

from nhlora_hf import Classifier, NHLoraConfig
from nhlora_hf.heads.queries import QuerySlot, attend, train_query
from nhlora_hf.learning.state import read_state
from nhlora_hf.tuner.adapter import Adapter
from tests.support import tiny

ROUNDS = [tiny.names("red", 3, start) for start in (0, 3, 6)]
NOISE = 60


def learnt(classifier, classes, folder, **options):
    return classifier.learn(tiny.dataset(classes, noise=NOISE), folder, max_steps=1, disable_tqdm=True, **options)


@pytest.fixture(scope="module")
def versions(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("queries")
    classifier = Classifier.create(base, config=NHLoraConfig(max_query_slots=2, **tiny.DEFAULT_OPTIONS))
    for number, classes in enumerate(ROUNDS, 1):
        assert learnt(classifier, classes, folder / f"v{number}")["query_slot"]
    return folder


def test_a_query_learns_to_attend_to_the_one_patch_that_tells():
    torch.manual_seed(0)
    labels, places = torch.arange(2).repeat(60), torch.randint(30, (120,))
    inputs = torch.cat([torch.randn(120, 30, 48), torch.zeros(120, 30, 2)], dim=2)
    inputs[torch.arange(120), places, :16] += 2  # what marks the patch
    inputs[torch.arange(120), places, 16:32] += 2 * labels[:, None] - 1.0  # what tells its class
    query = train_query(inputs[:80], labels[:80])

    def accuracy(pooled):
        return float(((pooled[80:, 16:32].sum(dim=1) > 0) == labels[80:]).float().mean())

    assert accuracy(inputs.mean(dim=1)) < 0.85 and accuracy(attend(inputs, query)) >= 0.95


def test_a_slot_reorders_its_own_classes_and_keeps_their_best_score():
    slot = QuerySlot(width=1, rows=4)
    slot.bias, slot.scored, slot.share = torch.tensor([9, 0.0, 0.8, 9]), torch.tensor([0, 1, 1, 0.0]), torch.tensor(0.5)
    found = slot(torch.tensor([[0.3, 0.4, 0.2, 0.1]]), torch.zeros(1, 1))
    # The blend is 0.2 and 0.5, which moves down by 0.1 to meet the old best.
    torch.testing.assert_close(found, torch.tensor([[0.3, 0.1, 0.4, 0.1]]))


def test_a_later_slot_changes_no_weight_and_no_statistic_of_the_old_classes(versions):
    first, second = (Adapter(Classifier.load(versions / name).model) for name in ("v1", "v2"))
    assert all(key.startswith("classifier.") for key in tiny.differing(first.tensors(), second.tensors()))
    assert torch.equal(read_state(first).statistics.means, read_state(second).statistics.means[:3])
    assert torch.equal(first.head.query_slots[0].query, second.head.query_slots[0].query)
    assert [slot.scored.tolist() for slot in second.head.query_slots] == [[1] * 6, [0] * 3 + [1] * 3]


def test_a_full_head_replaces_a_slot_and_the_index_follows(versions):
    adapter = Adapter(Classifier.load(versions / "v3").model)
    state = read_state(adapter)
    assert (
        len(state.queries) == adapter.config.query_slots == 2 and state.queries[1].counts.tolist() == [0] * 6 + [12] * 3
    )
    for slot, own in enumerate(state.queries):
        assert state.index.rows[state.index.in_slot(slot)].bincount(minlength=9).tolist() == own.counts.tolist()


def test_a_slot_does_not_store_the_mean_of_one_image_of_an_older_class(versions, tmp_path):
    classifier, image = Classifier.load(versions / "v2"), tiny.images(ROUNDS[0][0], 1, "later")
    classifier.learn({ROUNDS[0][0]: image}, tmp_path / "v3")
    assert [own.counts[0] for own in read_state(Adapter(classifier.model)).queries] == [13, 0]
    classifier.forget(image)
    torch.testing.assert_close(
        tiny.logits(classifier.model).argmax(dim=1), tiny.logits(Classifier.load(versions / "v2").model).argmax(dim=1)
    )
    assert [own.counts[0] for own in read_state(Adapter(classifier.model)).queries] == [12, 0]


def test_training_the_adapters_drops_the_slots_that_it_makes_stale(versions, tmp_path):
    classifier = Classifier.load(versions / "v2")
    learnt(classifier, ROUNDS[2], tmp_path / "v3", effort="full")
    assert [slot.scored.tolist() for slot in Adapter(classifier.model).head.query_slots] == [[0] * 6 + [1] * 3]


def test_the_slots_count_in_every_way_of_predicting(versions, tmp_path):
    classifier, pixels = Classifier.load(versions / "v2"), tiny.pixels()
    expected = tiny.logits(classifier.model)
    torch.testing.assert_close(tiny.logits(AutoPeftModel.from_pretrained(versions / "v2")), expected)
    with torch.no_grad():
        torch.testing.assert_close(classifier.model(pixel_values=pixels[3:4]).logits, expected[3:4], atol=1e-4, rtol=0)
        stock = classifier.model(pixel_values=pixels, output_hidden_states=True).logits
    torch.testing.assert_close(stock, expected, atol=1e-3, rtol=0)
    classifier.export(tmp_path / "onnx")
    (logits,) = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx").run(
        ["logits"], {"pixel_values": pixels.numpy()}
    )
    np.testing.assert_allclose(logits, expected, atol=1e-3)
    del Adapter(classifier.model).head.queries[:]
    assert not torch.allclose(tiny.logits(classifier.model), expected, atol=0.01)


def test_siblings_bring_their_own_slots_and_share_their_parents(versions, tmp_path):
    other = Classifier.load(versions / "v1")
    learnt(other, ROUNDS[2], tmp_path / "other")
    both = Classifier.combine([versions / "v2", tmp_path / "other"], tmp_path / "both")
    state = read_state(Adapter(both.model))
    assert [int(own.counts.sum()) for own in state.queries] == [108, 36]
    assert [int(state.index.in_slot(slot).sum()) for slot in range(2)] == [108, 36]
